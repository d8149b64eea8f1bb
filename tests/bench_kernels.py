"""Kernels for the tests of `oracle bench`."""

import os
import time

import torch
from jaxtyping import Float

import oracle
from tests import support


@oracle.op
def cubed(x: Float[torch.Tensor, "rows width"]) -> Float[torch.Tensor, "rows width"]:
    return x**3


@oracle.kernel(cubed)
def cubes(x):
    return (x.float() ** 3).to(x.dtype)


@oracle.kernel("paged_attention")
def right(q, k_cache, v_cache, block_table, seq_lens, query_start):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start)


@oracle.kernel("paged_attention")
def plans(q, k_cache, v_cache, block_table, seq_lens):
    return lambda: support.paged(q, k_cache, v_cache, block_table, seq_lens)[0]


@oracle.kernel("paged_attention")
def loses_a_key_when_long(q, k_cache, v_cache, block_table, seq_lens):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens - (seq_lens > 1000).int())[0]


@oracle.kernel("paged_attention")
def reads_whole_pages(q, k_cache, v_cache, block_table, seq_lens, page_size):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens + -seq_lens % page_size)[0]


@oracle.kernel("paged_attention")
def works_in_its_plan(q, k_cache, v_cache, block_table, seq_lens):
    out = support.paged(q, k_cache, v_cache, block_table, seq_lens)[0]
    return lambda: out


calls = []


@oracle.kernel("paged_attention")
def wears_out(q, k_cache, v_cache, block_table, seq_lens):
    calls.append(None)
    return support.paged(q, k_cache, v_cache, block_table, seq_lens)[0] * (1 + (len(calls) > 12))


@oracle.kernel("paged_attention")
def crashes(q):
    os.abort()


@oracle.kernel("rms_norm")
def hangs(x):
    time.sleep(600)


@oracle.kernel("paged_attention")
def only_compiles(q):
    from oracle.runtimes import compiled

    compiled.launch_skipped()
    return torch.empty_like(q)


@oracle.kernel("cache_write", framework="numpy", layout="flat", dtypes=["float32"], page_sizes=[4])
def numpy_write(key, value, k_cache, v_cache, slots):
    k_cache[slots], v_cache[slots] = key, value
