"""Every form of an argument states the same facts, in every layout and framework."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

import oracle
from oracle.reference import LAYOUTS, CacheShape
from tests.support import dense, first_violation, norm, paged, write

CACHES = ["auto", "float8_e4m3fn", "float8_e5m2", "int8"]


def table_of(starts, pages):
    rows = [pages[a:b] for a, b in pairwise(starts)]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


@oracle.kernel("paged_attention")
def csr(q, k_cache, v_cache, kv_indptr, kv_indices, last_page_len, page_size, query_start):
    lens = (kv_indptr.diff() - 1).clamp(min=0) * page_size + last_page_len
    return paged(q, k_cache, v_cache, table_of(kv_indptr, kv_indices), lens, query_start)


@oracle.kernel("paged_attention")
def openvino(
    q,
    k_cache,
    v_cache,
    past_lens,
    subsequence_begins,
    block_indices,
    block_indices_begins,
    max_context_len,
):
    lens = past_lens + subsequence_begins.diff()
    assert past_lens.min() >= 0 and lens.max() == max_context_len
    table = table_of(block_indices_begins, block_indices)
    return paged(q, k_cache, v_cache, table, lens, subsequence_begins)


@oracle.kernel("paged_attention", lse_base=2)
def padded(
    q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, num_decodes, out, lse
):
    counts = query_start[: num_seqs + 1].diff()
    assert (counts[:num_decodes] == 1).all() and (counts[num_decodes:] != 1).all()
    out[:], natural = paged(q, k_cache, v_cache, block_table, seq_lens[:num_seqs], query_start)
    lse[:] = natural / math.log(2)


@oracle.kernel("paged_attention")
def unpaged(q, k, v, key_start, query_start, causal, kv_head_mapping):
    out = torch.zeros_like(q)
    for s in range(len(key_start) - 1):
        rows, keys = slice(*query_start[s : s + 2]), slice(*key_start[s : s + 2])
        if keys.start < keys.stop and rows.start < rows.stop:
            own_k, own_v = k[keys][:, kv_head_mapping], v[keys][:, kv_head_mapping]
            out[rows] = dense(q[rows], own_k, own_v, causal=causal)[0]
    return out


@oracle.kernel("paged_attention", cache_dtypes=CACHES)
def quantised(q, k_cache, v_cache, block_table, seq_lens, q_scale, k_scale_tensor, v_scale, out):
    assert q.dtype == k_cache.dtype
    scales = {"k_scale": k_scale_tensor.item(), "v_scale": v_scale}
    out[:] = paged(q.float() * q_scale, k_cache, v_cache, block_table, seq_lens, **scales)[0]


@oracle.kernel("paged_attention")
def planned(q, k_cache, v_cache, block_table, seq_lens, scratch):
    lens = scratch("lens", seq_lens.shape, torch.int32)
    assert lens.unique().tolist() in ([-1], [0x7B7B7B7B])
    assert not scratch("counter", [4], "float32", zeroed=True).any()
    lens.copy_(seq_lens)
    return lambda: paged(q, k_cache, v_cache, block_table, lens)[0]


@oracle.kernel("cache_write", cache_dtypes=CACHES)
def by_position(
    key, value, k_cache, v_cache, batch_indices, positions, block_table, k_scale, v_scale
):
    size = k_cache.shape[1]
    slots = block_table[batch_indices, positions // size].long() * size + positions % size
    write(key, value, k_cache, v_cache, slots, k_scale, v_scale)


@oracle.kernel("cache_write", layout="tpu")
def by_slice(key, value, kv_cache, slices, num_slices):
    page_size, lanes = kv_cache.shape[1], key.shape[2]
    for slot, row, length in slices.T.tolist()[:num_slices]:
        page, first = divmod(slot, page_size)
        both = torch.stack([key[row : row + length], value[row : row + length]], 2).flatten(1, 2)
        kv_cache[page, first : first + length] = torch.nn.functional.pad(both, (0, -lanes % 128))


@oracle.kernel("cache_write", assumes=["small_pool"], dtypes=["bfloat16"], cache_dtypes=["float16"])
def functional(key, value, k_cache, v_cache, slots):
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    write(key, value, k_cache, v_cache, slots)
    return k_cache, v_cache


@oracle.kernel("qk_norm", weight_offset=1, eps=1e-5)
def gemma(q, k, q_weight, k_weight):
    q.copy_(norm(q, 1 + q_weight.float(), 1e-5))
    k.copy_(norm(k, 1 + k_weight.float(), 1e-5))


@oracle.kernel("qk_norm", framework="numpy")
def in_numpy(q, k, q_weight, k_weight, eps, k_eps):
    for x, weight, epsilon in ((q, q_weight, eps), (k, k_weight, k_eps)):
        wide = x.astype(np.float32)
        x[...] = (
            wide / np.sqrt((wide**2).mean(-1, keepdims=True) + epsilon) * weight.astype(np.float32)
        )


@pytest.mark.parametrize(
    "kernel",
    [
        csr,
        openvino,
        padded,
        unpaged,
        quantised,
        planned,
        by_position,
        by_slice,
        functional,
        gemma,
        in_numpy,
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_a_right_kernel_passes(kernel):
    assert first_violation(kernel) is None


def test_jax_arrays_are_judged():
    jax = pytest.importorskip("jax")

    def with_eps(extra):
        @jax.jit
        def one(x, weight, eps):
            wide = x.astype("float32")
            return (
                wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + eps + extra) * weight
            ).astype(x.dtype)

        @oracle.kernel("qk_norm", framework="jax")
        def normalise(q, k, q_weight, k_weight, eps):
            return one(q, q_weight, eps), one(k, k_weight, eps)

        return normalise

    assert first_violation(with_eps(0), cases=12) is None
    assert first_violation(with_eps(1e-3), cases=12).kind == "wrong value"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_holds_the_tokens_where_its_views_say(layout):
    def attend(tensors, q, block_table, seq_lens, page_size, kv_head_mapping):
        kv_heads = int(kv_head_mapping[-1]) + 1
        shape = CacheShape(-1, page_size, kv_heads, q.shape[2], q.itemsize)
        k, v = (x.flatten(3) for x in LAYOUTS[layout].views(shape, *tensors))
        return paged(q, k, v, block_table, seq_lens)

    def apart(q, k_cache, v_cache, block_table, seq_lens, page_size, kv_head_mapping):
        return attend([k_cache, v_cache], q, block_table, seq_lens, page_size, kv_head_mapping)

    def fused(q, kv_cache, block_table, seq_lens, page_size, kv_head_mapping):
        return attend([kv_cache], q, block_table, seq_lens, page_size, kv_head_mapping)

    function = apart if len(LAYOUTS[layout].shapes(1, 1, 1, 16, 2)) == 2 else fused
    kernel = oracle.kernel("paged_attention", layout=layout, assumes=["small_pool"])(function)
    assert first_violation(kernel, cases=30) is None


def test_a_kernel_that_ignores_num_seqs_fails():
    @oracle.kernel("paged_attention")
    def attend(q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs):
        return paged(q, k_cache, v_cache, block_table, seq_lens, query_start)

    assert first_violation(attend) is not None


def test_a_kernel_that_ignores_num_slices_fails():
    @oracle.kernel("cache_write", layout="tpu")
    def store(key, value, kv_cache, slices, num_slices):
        by_slice(key, value, kv_cache, slices, slices.shape[1])

    assert first_violation(store) is not None
