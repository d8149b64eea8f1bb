"""Sparse MLA: each query gathers the cache rows in its list, and all its heads attend to them."""

import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.attention import PAGED, Scratch, require_heads, split_states
from oracle.targets.triton.attention_kernels import in_page, split_range, widened
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    is_aligned,
    lanes_for,
    load_rows,
    overlapping,
    require_shapes,
    store_rows,
    take_turn,
    tiles_of,
    unspecialised_jit,
)
from oracle.targets.triton.softmax import LOG2_E, NOTHING, absorb, finish, merge_splits
from oracle.targets.triton.tiling import choose_tiling


@kernel("mla_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PAGED)
def sparse_mla_attention(
    q: Tensor, kv_cache: Tensor, topk_slots: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch,
    scale: float, sinks: Tensor | None = None, k_scale: float = 1.0,
) -> None:  # fmt: skip
    """A row of the cache is a key, and its first `out.shape[2]` lanes are the value.

    A slot of -1 names no key. The rows from `query_start[-1]` on are padding.
    """
    require_shapes(kv_cache=(kv_cache, (-1, -1, -1)), topk_slots=(topk_slots, (len(q), -1)))
    require_heads(q, kv_cache[:, :, None], out.shape[-1], out, lse, sinks=sinks)
    (tokens, q_heads, head_size), topk = out.shape, topk_slots.shape[1]
    lanes, tail = lanes_for(head_size), q.shape[2] - head_size
    if not tail:
        raise UsageError(f"a row of the cache needs more lanes than the value's {head_size}")
    if tokens == 0:
        return
    aligned = out.itemsize == 2 and is_aligned(q, kv_cache, kv_cache[..., -tail:], out)
    tiling = choose_tiling(q, 1, 1, topk, tail=tail, aligned=aligned)
    states = [lse] * 3  # stand-ins that are never written
    if tiling.splits > 1:
        states = split_states(scratch, (tokens, q_heads, tiling.splits), lanes)
        aligned &= is_aligned(states[0])
    results = (
        *(*states, tiling.splits, query_start, len(query_start) - 1),
        *(out, *out.stride()[:2], lse, *lse.stride(), sinks, float(k_scale)),
    )
    both = {"HEAD": head_size, "LANES": lanes, "ALIGNED": aligned, **overlapping(q.device)}
    attend_listed[tokens * -(-q_heads // tiling.rows), tiling.splits](
        q, *q.stride()[:2], kv_cache, kv_cache.stride(0) * kv_cache.itemsize, kv_cache.stride(1),
        topk_slots, topk_slots.stride(0), topk, float(scale * k_scale), *results, q_heads, **both,
        TAIL=tail, TAIL_LANES=lanes_for(tail), PAGE=kv_cache.shape[1],
        ROWS=tiling.rows, KEYS=tiling.keys, num_warps=tiling.warps,
        num_stages=2 * tiling.stages - 1,  # the slots of the keys take half of them
    )  # fmt: skip
    if tiling.splits > 1:
        rows, splits = tiling.merge_tile()
        merge_splits[(tiles_of(q, rows),)](
            *results, tokens, q_heads, **both, ROWS=rows, SPLITS=splits
        )


@unspecialised_jit
def attend_listed(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    cache: tl.tensor, page_bytes: tl.tensor, row_stride: tl.int64,
    topk_slots: tl.tensor, list_stride: tl.int64, topk: tl.int32, scale: tl.float32,
    totals: tl.tensor, peaks: tl.tensor, masses: tl.tensor, splits: tl.int32,
    query_start: tl.tensor, num_seqs: tl.int32,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_token_stride: tl.int64, lse_head_stride: tl.int64,
    sinks: tl.tensor, v_scale: tl.float32, q_heads: tl.int32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
    TAIL: tl.constexpr, TAIL_LANES: tl.constexpr,  # a key is its value and TAIL more lanes
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from one tile of a query's heads to one split of its list."""
    take_turn(OVERLAP)
    tiles = tl.cdiv(q_heads, ROWS)
    token, head = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    if token >= tl.load(query_start + num_seqs):
        return
    live = head < q_heads
    DTYPE: tl.constexpr = out.dtype.element_ty
    q_starts = q + token * q_token_stride + head * q_head_stride
    query = load_rows(q_starts, live, HEAD, LANES, ALIGNED)
    query_tail = load_rows(q_starts + HEAD, live, TAIL, TAIL_LANES, ALIGNED)

    peak = tl.full([ROWS], NOTHING, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, LANES], tl.float32)
    begin, end = split_range(0, topk, splits, KEYS)
    for start in range(begin, end, KEYS):
        entry = start + tl.arange(0, KEYS)
        slot = tl.load(topk_slots + token * list_stride + entry, entry < end, other=-1)
        used = slot >= 0
        k_starts = in_page(cache + slot % PAGE * row_stride, slot // PAGE, page_bytes)
        k = widened(load_rows(k_starts, used, HEAD, LANES, ALIGNED), DTYPE)
        k_tail = widened(load_rows(k_starts + HEAD, used, TAIL, TAIL_LANES, ALIGNED), DTYPE)
        z = tl.dot(query, tl.trans(k), input_precision="ieee")
        z = tl.dot(query_tail, tl.trans(k_tail), z, input_precision="ieee")
        z = tl.where(used[None, :], z * scale, NOTHING)
        weights, decay, peak, mass = absorb(z, LOG2_E, peak, mass)
        total = tl.dot(weights.to(DTYPE), k, total * decay[:, None], input_precision="ieee")

    if splits == 1:
        finish(
            total, peak, mass, head, live, sinks, v_scale,
            out + token * out_token_stride + head * out_head_stride,
            lse + token * lse_token_stride + head * lse_head_stride,
            HEAD, ALIGNED,
        )  # fmt: skip
    else:
        state = (token.to(tl.int64) * q_heads + head) * splits + tl.program_id(1)
        store_rows(totals + state * LANES, live, total, LANES, ALIGNED)
        tl.store(peaks + state, peak, live)
        tl.store(masses + state, mass, live)
