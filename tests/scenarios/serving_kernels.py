"""Writes, attentions and copies that serve together: right ones, and some with planted faults."""

import os
import time

import torch

import oracle
from tests import support

SMALL = {"device": "cpu", "heads": [(4, 2)], "head_sizes": [32], "page_sizes": [4, 16]}
ANY_CACHE = {**SMALL, "cache_dtypes": ["auto", "float8_e4m3fn", "int8"]}
STATE = {}


@oracle.kernel("cache_write", **ANY_CACHE)
def write(key, value, k_cache, v_cache, slots, k_scale, v_scale):
    support.write(key, value, k_cache, v_cache, slots, k_scale, v_scale)


@oracle.kernel("paged_attention", **ANY_CACHE)
def attend(q, k_cache, v_cache, block_table, seq_lens, query_start, window, k_scale, v_scale):
    features = {"window": window, "k_scale": k_scale, "v_scale": v_scale}
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start, **features)


@oracle.kernel("copy_pages", **ANY_CACHE)
def copy(source, target, pairs):
    raw = support.INTEGERS[source.itemsize]
    target.view(raw)[pairs[:, 1]] = source.view(raw)[pairs[:, 0]]


@oracle.kernel(
    "cache_write", **SMALL, layout="hnd_stacked", supports=lambda max_query_len: max_query_len == 1
)
def append_by_position(key, value, kv_cache, kv_indptr, kv_indices, batch_indices, positions):
    page_size = kv_cache.shape[3]
    pages = kv_indices[kv_indptr[batch_indices] + positions // page_size].long()
    support.write(key, value, *kv_cache.transpose(2, 3), pages * page_size + positions % page_size)


@oracle.kernel(
    "paged_attention", **SMALL, layout="hnd_stacked", framework="numpy", dtypes=["float16"]
)
def decode_in_numpy(q, kv_cache, block_table, seq_lens):
    q, kv_cache, block_table, seq_lens = map(torch.from_numpy, (q, kv_cache, block_table, seq_lens))
    return support.paged(q, *kv_cache.transpose(2, 3), block_table, seq_lens)[0].numpy()


@oracle.kernel("paged_attention", **SMALL, assumes=["no_prefix"])
def prefill_only(q, k_cache, v_cache, block_table, seq_lens, query_start):
    assert torch.equal(query_start.diff(), seq_lens)
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start)


@oracle.kernel("paged_attention", **SMALL | {"head_sizes": [64]})
def other_heads(q, k_cache, v_cache, block_table, seq_lens):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens)


@oracle.kernel("paged_attention", **SMALL)
def remembers_pages(q, k_cache, v_cache, block_table, seq_lens):
    """While a request only grows by one, it trusts its copy of a page that is full."""
    length, table, page_size = int(seq_lens[0]), block_table.clone(), k_cache.shape[1]
    key = k_cache.data_ptr(), length
    if (before := STATE.get((key[0], length - 1))) is not None:
        table[0, : (length - 1) // page_size] = before[: (length - 1) // page_size]
    STATE[key] = block_table[0].clone()
    return support.paged(q, k_cache, v_cache, table, seq_lens)


@oracle.kernel("cache_write", **SMALL)
def writes_a_slot_once(key, value, k_cache, v_cache, slots):
    done = STATE.setdefault(k_cache.data_ptr(), set())
    fresh = torch.tensor([slot not in done for slot in slots.tolist()])
    done.update(slots.tolist())
    support.write(key, value, k_cache, v_cache, slots.where(fresh, -1))


@oracle.kernel("cache_write", **SMALL, assumes=["scratch_page_tail"])
def soils_the_tail(key, value, k_cache, v_cache, slots, block_table, seq_lens):
    support.write(key, value, k_cache, v_cache, slots)
    for pages, length in zip(block_table, seq_lens.tolist(), strict=True):
        page, row = divmod(length - 1, v_cache.shape[1])
        v_cache[pages[page], row + 1 :] = torch.nan


def _multiplies_the_tail(q, k_cache, v_cache, block_table, seq_lens):
    last = block_table.gather(1, (seq_lens[:, None].long() - 1).clamp(min=0) // k_cache.shape[1])[
        :, 0
    ]
    out, _ = support.paged(q, k_cache, v_cache, block_table, seq_lens)
    return out + (0 * v_cache[last]).flatten(1).sum(1)[:, None, None]


needs_finite = oracle.kernel("paged_attention", **SMALL)(_multiplies_the_tail)
assumes_finite = oracle.kernel("paged_attention", **SMALL, assumes=["finite_unused_slots"])(
    _multiplies_the_tail
)


@oracle.kernel("copy_pages", **ANY_CACHE)
def copies_the_first_pair(source, target, pairs):
    copy(source, target, pairs[:1])


@oracle.kernel("paged_attention", **SMALL)
def crashes_on_two(q, k_cache, v_cache, block_table, seq_lens):
    if len(seq_lens) > 1:
        os.abort()
    return support.paged(q, k_cache, v_cache, block_table, seq_lens)


@oracle.kernel("cache_write", **SMALL)
def sleeps(key, value, k_cache, v_cache, slots):
    time.sleep(600)
