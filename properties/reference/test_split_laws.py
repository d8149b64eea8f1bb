"""Attention split over its keys comes back together: merged states, and V2's partitions."""

import math
from functools import reduce

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import (
    assert_close,
    at_most,
    dense,
    normal,
    page_sizes,
    paged,
    problems,
    rngs,
    single_problems,
)

KERNEL_EPS = 1e-6
partition_sizes = st.integers(1, 12)
decodes = problems(decode=True, without=["causal", "window", "softcap", "sinks"])


def merge(a, b):
    return ref.merge_states(*a, *b)


@st.composite
def states(draw):
    rng = draw(rngs)
    empty = normal(rng, 3, 2) > 1
    lse = draw(st.sampled_from([1, 1000])) * normal(rng, 3, 2)
    out = normal(rng, 3, 2, 4).masked_fill(empty[..., None], 0)
    return ref.Attended(out, lse.masked_fill(empty, -math.inf))


@given(states(), states())
def test_merging_is_commutative(a, b):
    assert_close(merge(a, b), merge(b, a))


@given(states(), states(), states())
def test_merging_is_associative(a, b, c):
    assert_close(merge(merge(a, b), c), merge(a, merge(b, c)))


@given(states(), st.sampled_from([0, math.nan]), st.sampled_from([-math.inf, math.inf]))
def test_an_empty_state_is_the_identity_whatever_its_output(a, out, lse):
    assert_close(merge(a, (torch.full_like(a.out, out), torch.full_like(a.lse, lse))), a)


@given(single_problems(), rngs, st.integers(1, 4))
def test_merging_any_partition_of_the_keys_gives_the_whole(problem, rng, count):
    sequence, options = problem
    part = torch.randint(count, (len(sequence.q), len(sequence.k)), generator=rng)
    sink_once = [options, *[options | {"sinks": None}] * (count - 1)]
    parts = [ref.attention(*sequence, selected=part == i, **sink_once[i]) for i in range(count)]
    assert_close(reduce(merge, parts), ref.attention(*sequence, **options))


@given(decodes, page_sizes, rngs, partition_sizes)
def test_v2_is_v1_for_any_partition_size(problem, page_size, rng, size):
    sequences, options = problem
    q, k, v, table, seq_lens, _ = paged(sequences, page_size, rng)
    options_v2 = options | {"partition_size": size, "k_scale": 2.0, "v_scale": 0.25}
    partitions = ref.decode_partitions(q, k / 2, v * 4, table, seq_lens, **options_v2)
    out = ref.reduce_partitions(partitions, seq_lens, partition_size=size)
    assert_close(out, dense(sequences, **options).out)


@given(decodes, page_sizes, rngs, partition_sizes)
def test_a_partition_is_the_attention_state_of_its_keys(problem, page_size, rng, size):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    e, m, o = ref.decode_partitions(*batch[:5], partition_size=size, **options)
    assert e.shape[2] == math.ceil(batch.seq_lens.max() / size)
    for s, sequence in enumerate(sequences):
        for r in range(e.shape[2]):
            own = torch.arange(len(sequence.k))[None] // size == r
            out, lse = ref.attention(*sequence, selected=own, **options)
            assert_close((o[s, :, r], (m + e.log())[s, :, r]), (out[0], lse[0]))
            assert ((e[s, :, r] >= 1) == own.any()).all() and (e[s, :, r] <= own.sum()).all()
            assert (m[s, :, r].isneginf() != own.any()).all()


@given(decodes, page_sizes, rngs, partition_sizes)
def test_the_reduction_reads_no_unwritten_partition(problem, page_size, rng, size):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    partitions = ref.decode_partitions(*batch[:5], partition_size=size, **options)
    unwritten = partitions.exp_sums == 0
    for buffer in partitions:
        buffer[unwritten] = math.nan
    out = ref.reduce_partitions(partitions, batch.seq_lens, partition_size=size)
    assert_close(out, dense(sequences, **options).out)


@given(decodes, page_sizes, rngs, partition_sizes)
def test_each_of_the_kernels_epsilons_is_a_relative_bias_of_at_most_itself(
    problem, page_size, rng, size
):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    exact = ref.decode_partitions(*batch[:5], partition_size=size, **options)
    biased = ref.decode_partitions(*batch[:5], partition_size=size, eps=KERNEL_EPS, **options)
    out = ref.reduce_partitions(exact, batch.seq_lens, partition_size=size)
    biased_out = ref.reduce_partitions(exact, batch.seq_lens, partition_size=size, eps=KERNEL_EPS)
    for x, y in (exact.tmp_output, biased.tmp_output), (out, biased_out):
        assert at_most((x - y).abs(), KERNEL_EPS * x.abs())
