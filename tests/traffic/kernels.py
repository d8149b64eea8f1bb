"""Kernels to record and to replay on."""

import numpy as np
import torch

import oracle
from oracle.reference import CacheShape, from_layout
from tests import support


@oracle.kernel("paged_attention", device="cpu")
def attend(q, k_cache, v_cache, block_table, seq_lens, query_start, window=None):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start, window=window)[0]


@oracle.kernel("paged_attention", device="cpu")
def loses_a_key(q, k_cache, v_cache, block_table, seq_lens, query_start, window=None):
    """A sequence that fills its last page is taken to be one key shorter."""
    lens = seq_lens - ((seq_lens % k_cache.shape[1] == 0) & (seq_lens > query_start.diff())).int()
    return support.paged(q, k_cache, v_cache, block_table, lens, query_start, window=window)[0]


@oracle.kernel(
    "paged_attention", framework="numpy", layout="hnd_fused", page_sizes=[4], dtypes=["float32"]
)
def elsewhere(q, kv_cache, kv_indptr, kv_indices, seq_lens, query_start):
    """Another framework, layout, page size, dtype and form of table."""
    pages, heads, size, lanes = kv_cache.shape
    shape = CacheShape(pages, size, heads, lanes // 2, 4)
    k, v = from_layout("hnd_fused", [torch.tensor(kv_cache)], shape)
    table = [torch.tensor(row) for row in np.split(kv_indices, kv_indptr[1:-1])]
    return support.paged(torch.tensor(q), k, v, table, seq_lens, query_start)[0].numpy()


@oracle.kernel("cache_write", device="cpu")
def write(key, value, k_cache, v_cache, slots):
    support.write(key, value, k_cache, v_cache, slots)


@oracle.kernel("qk_norm", device="cpu")
def norm(q, k, q_weight, k_weight, eps=1e-6):
    q.copy_(support.norm(q, q_weight, eps))
    k.copy_(support.norm(k, k_weight, eps))
