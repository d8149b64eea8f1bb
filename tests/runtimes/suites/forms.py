"""What our Triton kernels promise beyond the cases that a check draws, in the interpreter."""

import math

import pytest
import torch

from oracle import reference
from oracle.targets import triton as ours

FP16 = torch.float16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend(kernel, q, caches, lengths, value_size=None, **options):
    """Every sequence has the whole cache for its pages. Rows that are not written stay NaN."""
    queries, keys = torch.tensor([(0, 0), *lengths]).int().T.contiguous()
    table = torch.arange(len(caches[0])).int().expand(len(lengths), -1)
    out = torch.full_like(q[..., :value_size], math.nan)
    if kernel is not ours.invariant_attention:
        options = {
            "scratch": lambda name, shape, dtype: torch.full(shape, math.nan, dtype=dtype),
            "max_seq_len": int(keys.max()),
            "max_query_len": int(queries.max()),
        } | options
    batch = table, keys[1:], queries.cumsum(0).int()
    kernel(q, *caches, *batch, out=out, lse=torch.empty(q.shape[:2]), **options)
    return out, batch


def assert_rounded(out, expected):
    """The weights and the result are rounded once each."""
    rounding = torch.finfo(out.dtype).eps * expected.abs().max()
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_a_scale_that_is_not_positive(scale):
    q, caches = torch.randn(5, 2, 32).to(FP16), torch.randn(2, 3, 16, 1, 32).to(FP16)
    out, batch = attend(ours.paged_attention, q, caches, [(5, 40)], scale=scale)
    expected = reference.paged_attention(
        q * math.copysign(scale != 0, scale), *caches, *batch, scale=0.2
    )
    assert_rounded(out, expected.out)


@pytest.mark.parametrize(("max_seq_len", "max_query_len"), [(1, 1), (10**6, 1), (10**6, 10**4)])
def test_wrong_hints_change_only_the_tiling(max_seq_len, max_query_len):
    q, caches = torch.randn(4, 2, 32).to(FP16), torch.randn(2, 9, 16, 1, 32).to(FP16)
    hints = {"max_seq_len": max_seq_len, "max_query_len": max_query_len}
    out, batch = attend(ours.paged_attention, q, caches, [(3, 140), (1, 7)], scale=0.2, **hints)
    assert_rounded(out, reference.paged_attention(q, *caches, *batch, scale=0.2).out)


def test_a_split_batch_leaves_its_padding_rows_alone():
    q, caches = torch.randn(3, 2, 32).to(FP16), torch.randn(2, 20, 16, 1, 32).to(FP16)
    out, _ = attend(ours.paged_attention, q, caches, [(1, 300)] * 3, scale=0.2, num_seqs=2)
    assert out.isnan().all(2).all(1).tolist() == [False, False, True]


def test_sequences_are_found_among_more_than_one_step_of_the_search():
    lengths = [(0, 0)] * 700
    lengths[0], lengths[255], lengths[256], lengths[699] = (1, 3), (1, 9), (1, 16), (1, 5)
    q, caches = torch.randn(4, 16, 32).to(FP16), torch.randn(2, 1, 16, 1, 32).to(FP16)
    out, batch = attend(ours.paged_attention, q, caches, lengths, scale=0.2)
    assert_rounded(out, reference.paged_attention(q, *caches, *batch, scale=0.2).out)


def test_the_invariant_form_gives_a_decode_the_bits_of_its_prefill():
    q, caches = torch.randn(150, 2, 32).to(FP16), torch.randn(2, 10, 16, 1, 32).to(FP16)
    options = {"scale": 0.2, "window": 70}
    whole, _ = attend(ours.invariant_attention, q, caches, [(150, 150)], **options)
    parts, _ = attend(ours.invariant_attention, q[100:], caches, [(1, 101), (49, 150)], **options)
    assert torch.equal(parts, whole[100:])


def test_mla_takes_any_size_of_value():
    q, cache = torch.randn(2, 3, 72).to(FP16), torch.randn(20, 16, 72).to(FP16)
    out, batch = attend(ours.mla_attention, q, [cache], [(1, 300), (1, 5)], 48, scale=0.1)
    expected = reference.paged_attention(q, *[cache[:, :, None]] * 2, *batch, scale=0.1)
    assert_rounded(out, expected.out[..., :48])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
@pytest.mark.parametrize("shape", [(11,), (11, 2, 3, 2, 5)])
def test_tokens_of_any_type_and_shape_come_back_from_their_ranks(shape, dtype):
    x = torch.randint(0, 255, (*shape, 2), dtype=dtype)[..., 0]
    shards = [torch.zeros(tokens, *shape[1:], dtype=dtype) for tokens in (3, 4, 4)]
    for rank, shard in enumerate(shards):
        ours.cp_split_zigzag(x.contiguous() if x.dim() > 1 else x, rank, 3, out=shard)
    assert torch.equal(shards[0], x[[0, 1, 10]])
    out = torch.zeros(shape, dtype=dtype)
    ours.cp_gather_zigzag(shards, out=out)
    assert torch.equal(out, x)
