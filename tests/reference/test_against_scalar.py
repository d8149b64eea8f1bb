"""The references against a scalar version of the same maths, and against torch's attention."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import (
    FP8,
    assert_close,
    normal,
    page_sizes,
    paged,
    problems,
    rngs,
    single_problems,
    writes,
)
from tests.reference import scalar

QUANTISED = [*FP8, torch.int8]
scales = st.floats(0.01, 5)


def real(x):
    return x.double().numpy()


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def scalar_attention(batch, **options):
    out, lse = scalar.paged_attention(
        *map(real, batch[:3]), *(x.tolist() for x in batch[3:]), **options
    )
    return torch.tensor(out), torch.tensor(lse)


@given(problems() | problems(decode=True), page_sizes, rngs)
def test_paged_attention(problem, page_size, rng):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    assert_close(ref.paged_attention(*batch, **options), scalar_attention(batch, **options))


@given(problems(min_queries=1), rngs, st.sampled_from(QUANTISED), scales, scales, scales)
def test_quantised_attention(problem, rng, dtype, q_scale, k_scale, v_scale):
    sequences, options = problem
    batch = paged(sequences, 3, rng, padding=0)
    q, k, v = ((3 * x).to(dtype) for x in batch[:3])
    factors = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    reals = [x.double() * scale for x, scale in zip((q, k, v), factors.values(), strict=True)]
    expected = scalar_attention([*reals, *batch[3:]], **options)
    assert_close(ref.paged_attention(q, k, v, *batch[3:], **factors, **options), expected)


@given(problems(min_queries=1), page_sizes, rngs, st.integers(1, 6))
def test_sparse_attention(problem, page_size, rng, k):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    lens = batch.seq_lens.repeat_interleave(batch.query_start.diff())
    indices = normal(rng, len(lens), 10).argsort(1)[:, :k]
    indices[indices >= lens[:, None]] = -1
    expected = scalar_attention(batch, topk_indices=indices.tolist(), **options)
    assert_close(ref.sparse_attention(*batch, topk_indices=indices, **options), expected)


@given(single_problems(without=["softcap", "sinks", "kv_head_mapping"]))
def test_attention_is_torchs(problem):
    (q, k, v), options = problem
    allowed, shift = torch.ones(len(q), len(k), dtype=torch.bool), len(k) - len(q)
    allowed = allowed.tril(shift) if options.get("causal", True) else allowed
    allowed = allowed.triu(shift - options.get("window", len(k)) + 1)
    ahead = torch.arange(len(k)) - torch.arange(shift, len(k))[:, None]
    bias = options.get("alibi_slopes", q.new_zeros(1))[:, None, None] * ahead
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)),
        attn_mask=bias.masked_fill(~allowed, -math.inf),
        scale=options.get("scale"),
        enable_gqa=True,
    )
    assert_close(ref.attention(q, k, v, **options).out, expected.transpose(0, 1))


@given(writes(dtypes=[torch.float32]))
def test_plain_cache_write(write):
    for ours, rows, cache in zip(ref.cache_write(*write), write[:2], write[2:4], strict=True):
        assert np.array_equal(real(ours), scalar.cache_write(real(rows), real(cache), write.slots))


@given(writes(dtypes=QUANTISED), scales, scales)
def test_quantised_cache_write(write, k_scale, v_scale):
    written = ref.cache_write(*write, k_scale=k_scale, v_scale=v_scale)
    for i, scale in enumerate([k_scale, v_scale]):
        rows, cache = write[i], write[2 + i]
        store = partial(scalar.quantise, dtype=name_of(cache.dtype), scale=scale)
        expected = scalar.cache_write(real(rows), real(cache), write.slots, store)
        assert np.array_equal(real(written[i]), expected)


@pytest.mark.parametrize("dtype", QUANTISED, ids=name_of)
def test_quantising_at_every_tie_and_on_each_side_of_it(dtype):
    values = torch.arange(256).to(torch.uint8).view(dtype).float()
    values = values[values.isfinite()].unique()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), 2 * values])
    expected = [scalar.quantise(each, name_of(dtype), 1) for each in x.tolist()]
    assert ref.quantise(x, dtype).double().tolist() == expected


@given(rngs, st.floats(1e-6, 1), st.sampled_from([{}, {"k_eps": 0.3, "weight_offset": 1.0}]))
def test_qk_norm(rng, eps, options):
    q, k, (q_weight, k_weight) = normal(rng, 3, 4, 5), normal(rng, 3, 2, 5), normal(rng, 2, 5)
    offset = options.get("weight_offset", 0)
    expected = (
        scalar.rms_norm(real(q), real(q_weight) + offset, eps),
        scalar.rms_norm(real(k), real(k_weight) + offset, options.get("k_eps", eps)),
    )
    ours = ref.qk_norm(q, k, q_weight, k_weight, eps=eps, **options)
    assert_close(ours, [torch.tensor(each) for each in expected])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int8], ids=name_of)
@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_every_element_is_where_its_layout_says_and_the_rest_is_zero(layout, dtype):
    shape = ref.CacheShape(2, 5, 3, 32, dtype.itemsize)
    caches = torch.randint(1, 128, (2, *shape[:4]), generator=torch.Generator(), dtype=dtype)
    tensors = [each.numpy() for each in ref.to_layout(layout, *caches)]
    assert [each.shape for each in tensors] == ref.cache_shapes(layout, shape)
    assert sum(np.count_nonzero(each) for each in tensors) == caches.numel()
    for index, value in np.ndenumerate(caches.numpy()):
        assert scalar.element(layout, tensors, shape, *index) == value
