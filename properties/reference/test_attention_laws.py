"""What attention depends on, and what it does not."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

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


@given(problems(), page_sizes, rngs, st.sampled_from([math.nan, math.inf, 0.0, 1e30]))
def test_paged_is_dense_for_any_page_size_numbering_and_padding(problem, page_size, rng, padding):
    sequences, options = problem
    batch = paged(sequences, page_size, rng, padding)
    assert_close(ref.paged_attention(*batch, **options), dense(sequences, **options))


@given(problems(), page_sizes, rngs, st.sampled_from([-1, 0, 2**30]))
def test_table_entries_past_a_sequence_are_not_read(problem, page_size, rng, entry):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    unused = page_size * torch.arange(batch.block_table.shape[1]) >= batch.seq_lens[:, None]
    batch = batch._replace(block_table=batch.block_table.masked_fill(unused, entry))
    assert_close(ref.paged_attention(*batch, **options), dense(sequences, **options))


@given(problems(), page_sizes, rngs, st.data())
def test_other_sequences_and_their_order_do_not_matter(problem, page_size, rng, data):
    sequences, options = problem
    shuffled = data.draw(st.permutations(sequences))
    together = ref.paged_attention(*paged(shuffled, page_size, rng), **options).out
    alone = [
        ref.paged_attention(*paged([each], page_size, rng), **options).out for each in shuffled
    ]
    assert_close(together, torch.cat(alone))


@given(single_problems(without=["causal"]), page_sizes, rngs, st.integers(1, 4))
def test_chunks_of_a_prefill_give_its_rows_from_shared_pages(problem, page_size, rng, chunk):
    sequence, options = problem
    q, k_cache, v_cache, table, seq_lens, _ = whole = paged([sequence], page_size, rng)
    starts = torch.tensor([*range(0, len(q), chunk), len(q)])
    chunks = table.expand(len(starts) - 1, -1), seq_lens - len(q) + starts[1:], starts
    chunked = ref.paged_attention(q, k_cache, v_cache, *chunks, **options)
    assert_close(chunked, ref.paged_attention(*whole, **options))


@given(single_problems(without=["kv_head_mapping"]))
def test_grouped_heads_are_kv_heads_repeated_in_place(problem):
    (q, k, v), options = problem
    repeated = [x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)]
    assert_close(ref.attention(q, k, v, **options), ref.attention(q, *repeated, **options))


@given(single_problems(), rngs, st.floats(-3, 3))
def test_attention_is_linear_in_the_values(problem, rng, a):
    (q, k, v), options = problem
    w = normal(rng, *v.shape)
    of_v, of_w, of_sum = (ref.attention(q, k, x, **options).out for x in (v, w, a * v + w))
    assert_close(of_sum, a * of_v + of_w)


@given(single_problems(without=["sinks", "causal", "kv_head_mapping"]))
def test_without_sinks_the_output_lies_among_the_visible_values(problem):
    (q, k, v), options = problem
    out = ref.attention(q, k, v, **options).out
    for row, stop in zip(out, range(len(k) - len(q) + 1, len(k) + 1), strict=True):
        visible = v[:stop][-options.get("window", stop) :]
        low, high = visible.repeat_interleave(q.shape[1] // k.shape[1], 1).aminmax(dim=0)
        assert at_most(low, row) and at_most(row, high)


@given(single_problems(without=["window"]), st.integers(0, 3))
def test_a_window_as_long_as_the_sequence_is_no_window(problem, spare):
    sequence, options = problem
    windowed = ref.attention(*sequence, window=len(sequence.k) + spare, **options)
    assert_close(windowed, ref.attention(*sequence, **options))


@given(single_problems(without=["window", "sinks", "causal", "kv_head_mapping"]))
def test_a_window_of_one_returns_the_querys_own_value(problem):
    (q, k, v), options = problem
    own = v[-len(q) :].repeat_interleave(q.shape[1] // k.shape[1], 1)
    assert_close(ref.attention(q, k, v, window=1, **options).out, own)


@given(single_problems(without=["scale"]), st.integers(1, 4), st.floats(0.1, 2))
def test_zero_lanes_change_nothing_at_a_fixed_scale(problem, lanes, scale):
    sequence, options = problem
    wide = ref.attention(*(pad(x, (0, lanes)) for x in sequence), scale=scale, **options).out
    assert_close(wide, pad(ref.attention(*sequence, scale=scale, **options).out, (0, lanes)))


@given(single_problems(without=["scale"]), st.floats(0.1, 10))
def test_a_factor_moves_between_q_and_the_scale(problem, a):
    (q, k, v), options = problem
    moved = ref.attention(a * q, k, v, scale=1 / a, **options)
    assert_close(moved, ref.attention(q, k, v, scale=1, **options))


@given(single_problems(without=["softcap", "sinks"]), rngs)
def test_without_a_cap_or_sinks_all_keys_may_shift_together(problem, rng):
    (q, k, v), options = problem
    shifted = ref.attention(q, k + normal(rng, *k.shape[1:]), v, **options).out
    assert_close(shifted, ref.attention(q, k, v, **options).out)


@given(single_problems(without=["causal"]), st.sampled_from([1e9, math.inf, math.nan]), st.data())
def test_a_key_that_is_not_visible_has_no_influence(problem, poison, data):
    (q, k, v), options = problem
    i = data.draw(st.integers(0, len(q) - 1))
    distance = len(k) - len(q) + i - torch.arange(len(k))[:, None, None]
    hidden = (distance < 0) | (distance >= options.get("window", math.inf))
    changed = ref.attention(q, *(x.masked_fill(hidden, poison) for x in (k, v)), **options)
    assert_close(changed.out[i], ref.attention(q, k, v, **options).out[i])


@given(single_problems(without=["sinks", "causal"]), st.integers(1, 3))
def test_a_query_before_the_first_key_gives_zero_and_minus_infinity(problem, early):
    (q, k, v), options = problem
    out, lse = ref.attention(q[:1].expand(early + len(k), -1, -1), k, v, **options)
    assert not out[:early].any() and lse[:early].isneginf().all()
    assert lse[early:].isfinite().all()


@given(single_problems(without=["sinks"]), rngs, st.booleans())
def test_a_sink_scales_the_output_by_a_sigmoid_and_is_off_at_minus_infinity(problem, rng, off):
    sequence, options = problem
    sinks = normal(rng, sequence.q.shape[1]) - (math.inf if off else 0)
    out, lse = ref.attention(*sequence, **options)
    expected = out * torch.sigmoid(lse - sinks)[..., None], torch.logaddexp(lse, sinks)
    assert_close(ref.attention(*sequence, sinks=sinks, **options), expected)


@given(st.integers(1, 4096))
def test_every_engines_window_argument_names_the_same_keys(window):
    assert ref.window_from("size", window) == ref.window_from("left", window - 1) == window
    assert ref.window_from("sglang", window) == window + 1
    off = ("size", None), ("size", 0), ("left", -1), ("sglang", 0), ("sglang", -1)
    assert all(ref.window_from(*argument) is None for argument in off)
