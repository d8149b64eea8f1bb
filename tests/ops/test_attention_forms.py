"""Attention in its other forms: a right kernel passes, and one with a narrow fault does not."""

import pytest
import torch

import oracle
from tests.support import dense, first_violation, gather, paged, write

CACHES = ["auto", "float8_e4m3fn", "int8"]


def write_attention(fault):
    @oracle.kernel("write_attention", cache_dtypes=CACHES)
    def attend(
        q,
        key,
        value,
        k_cache,
        v_cache,
        slots,
        block_table,
        seq_lens,
        query_start,
        window,
        k_scale,
        v_scale,
    ):
        def store():
            write(key, value, k_cache, v_cache, slots, k_scale, v_scale)

        if fault != "attends first":
            store()
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        out, _ = paged(
            q, k_cache, v_cache, block_table, seq_lens, query_start, window=window, **scales
        )
        if fault == "attends first":
            store()
        if fault == "takes the write back":
            write(key * 0, value, k_cache, v_cache, slots, k_scale, v_scale)
        return out

    return attend


def partitioned_decode(fault):
    @oracle.kernel("partitioned_decode", dtypes=["bfloat16", "float32"])
    def attend(
        q, k_cache, v_cache, block_table, seq_lens, partition_size, exp_sums, max_logits, tmp_output
    ):
        out = torch.zeros_like(q)
        for s, length in enumerate(seq_lens.tolist()):
            k, v = (gather(cache, block_table[s], length) for cache in (k_cache, v_cache))
            starts = range(0, length, partition_size)
            for r, start in enumerate(starts):
                keys = slice(start, start + partition_size)
                part, lse = dense(q[s : s + 1], k[keys], v[keys])
                max_logits[s, :, r], exp_sums[s, :, r], tmp_output[s, :, r] = (
                    lse[0],
                    1,
                    part[0] / (1 + 1e-6),
                )
            used = slice(None if fault == "reads every partition" else len(starts))
            if length:
                peak = max_logits[s, :, used].amax(1, keepdim=True)
                weights = exp_sums[s, :, used] * (max_logits[s, :, used] - peak).exp()
                weights = exp_sums[s, :, used] if fault == "forgets the maxima" else weights
                total = (weights[..., None] * tmp_output[s, :, used].float()).sum(1)
                out[s] = total / (weights.sum(1, keepdim=True) + 1e-6)
        return out

    return attend


def mla_attention(fault):
    @oracle.kernel("mla_attention", cache_dtypes=CACHES)
    def attend(q, kv_cache, block_table, seq_lens, query_start, scale, value_size, k_scale):
        k = kv_cache[:, :, None]
        v = k[..., -value_size:] if fault == "takes the last lanes" else k[..., :value_size]
        if fault == "drops the rotary lanes":
            q, k = q[..., :value_size], v
        scales = {"scale": scale, "k_scale": k_scale, "v_scale": k_scale}
        return paged(q, k, v, block_table, seq_lens, query_start, **scales)

    return attend


def sparse_attention(fault):
    @oracle.kernel("sparse_attention")
    def attend(
        q, k_cache, v_cache, block_table, seq_lens, query_start, topk_indices, window, causal
    ):
        out, starts = torch.zeros_like(q), query_start.tolist()
        for s, length in enumerate(seq_lens.tolist()):
            rows = slice(starts[s], starts[s + 1])
            indices = topk_indices[rows].long()
            if fault == "stops at the first -1":
                indices = indices.where((indices < 0).cumsum(1) == 0, -1)
            if fault == "takes -1 as 0":
                indices = indices.clamp(min=0)
            if length and len(indices):
                picked = (indices[..., None] == torch.arange(length)).any(1)
                k, v = (gather(cache, block_table[s], length) for cache in (k_cache, v_cache))
                out[rows] = dense(q[rows], k, v, window=window, causal=causal, picked=picked)[0]
        return out

    return attend


FAULTS = {
    write_attention: ["attends first", "takes the write back"],
    partitioned_decode: ["reads every partition", "forgets the maxima"],
    mla_attention: ["takes the last lanes", "drops the rotary lanes"],
    sparse_attention: ["stops at the first -1", "takes -1 as 0"],
}


@pytest.mark.parametrize("make", FAULTS)
def test_a_right_kernel_passes(make):
    assert first_violation(make(None), cases=150) is None


@pytest.mark.parametrize(("make", "fault"), [(m, f) for m in FAULTS for f in FAULTS[m]])
def test_a_wrong_kernel_fails(make, fault):
    assert first_violation(make(fault)).kind == "wrong value"
