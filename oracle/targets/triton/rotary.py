"""Rotary embedding of the queries and keys, in place, alone or with the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.cache import require_cache, store_slots
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    ROW_PROMISES,
    WEIGHT_DTYPES,
    load_rows,
    require_shapes,
    row_sizes,
    rows_of,
    store_rows,
    tiles_of,
    unspecialised_jit,
)


@kernel("rope", dtypes=DTYPES, weight_dtypes=WEIGHT_DTYPES, promises=ROW_PROMISES)
def rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, *, interleaved: bool = False
) -> None:
    """(a, b) -> (a cos - b sin, b cos + a sin), computed in float32 and rounded once."""
    no_write = None, 0, 0, *(None, 0, 0, 0, 1.0) * 2, None
    launch(q, k, positions, cos_sin, interleaved, no_write, page_size=1)


@kernel("rope_write", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=ROW_PROMISES)
def rope_write(
    q: Tensor, k: Tensor, value: Tensor, positions: Tensor, cos_sin: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    *,
    interleaved: bool = False, k_scale: float = 1.0, v_scale: float = 1.0,
) -> None:  # fmt: skip
    """`rope`, and `cache_write` of the rotated k and the value, in one launch."""
    require_cache(k, value, k_cache, v_cache, slots)
    write = (
        *(value, *value.stride()[:2]),
        *(k_cache, *k_cache.stride()[:3], float(k_scale)),
        *(v_cache, *v_cache.stride()[:3], float(v_scale), slots),
    )
    launch(q, k, positions, cos_sin, interleaved, write, k_cache.shape[1], value, k_cache, v_cache)


def launch(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool,
    write: tuple[object, ...], page_size: int, *written: Tensor,
) -> None:  # fmt: skip
    pairs = count_pairs(q, k, cos_sin)
    require_shapes(positions=(positions, q.shape[:1]))
    sizes = row_sizes(q, k, cos_sin, *written)
    q_tiles, k_tiles = tiles_of(q, sizes["ROWS"]), tiles_of(k, sizes["ROWS"])
    rotate_both[(q_tiles + k_tiles,)](
        q, *q.stride()[:2], k, *k.stride()[:2], positions, cos_sin, cos_sin.stride(0),
        *write, len(q), q_tiles,
        Q_HEADS=q.shape[1], KV_HEADS=k.shape[1], PAGE=page_size,
        PAIRS=pairs, INTERLEAVED=bool(interleaved), **sizes,
    )  # fmt: skip


def count_pairs(q: Tensor, k: Tensor, cos_sin: Tensor) -> int:
    """How many pairs of each head turn, if the shapes agree."""
    require_shapes(q=(q, (-1, -1, -1)), k=(k, (len(q), -1, q.shape[-1])))
    require_shapes(cos_sin=(cos_sin, (-1, -1)))
    rotary = cos_sin.shape[1]
    if rotary % 2 or not 0 < rotary <= q.shape[2]:
        raise UsageError(f"cos_sin must have an even width from 2 to {q.shape[2]}, not {rotary}")
    return rotary // 2


@unspecialised_jit
def rotate_both(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    key: tl.tensor, key_token_stride: tl.int64, key_head_stride: tl.int64,
    positions: tl.tensor, cos_sin: tl.tensor, cos_sin_stride: tl.int64,
    value: tl.tensor, value_token_stride: tl.int64, value_head_stride: tl.int64,
    k_cache: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    k_scale: tl.float32,
    v_cache: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    v_scale: tl.float32,
    slots: tl.tensor,  # None if nothing is written
    tokens: tl.int32, q_tiles: tl.int32,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """The first `q_tiles` programs take q, and the others k and the value."""
    tile = tl.program_id(0)
    if tile < q_tiles:
        token, head, live = rows_of(tile, tokens, Q_HEADS, ROWS)
        angles = cos_sin + tl.load(positions + token, live, other=0) * cos_sin_stride
        q_starts = q + token * q_token_stride + head * q_head_stride
        rotate(q_starts, live, angles, PAIRS, INTERLEAVED, HEAD, LANES, ALIGNED)
    else:
        token, head, live = rows_of(tile - q_tiles, tokens, KV_HEADS, ROWS)
        angles = cos_sin + tl.load(positions + token, live, other=0) * cos_sin_stride
        k_starts = key + token * key_token_stride + head * key_head_stride
        keys = rotate(k_starts, live, angles, PAIRS, INTERLEAVED, HEAD, LANES, ALIGNED)
        if slots is not None:
            slot = tl.load(slots + token, live, other=-1)
            v_starts = value + token * value_token_stride + head * value_head_stride
            v = load_rows(v_starts, live, HEAD, LANES, ALIGNED)
            to_k, to_v = k_cache + head * k_head_stride, v_cache + head * v_head_stride
            store_slots(to_k, k_page_stride, k_row_stride, slot, keys, k_scale, PAGE, HEAD, ALIGNED)
            store_slots(to_v, v_page_stride, v_row_stride, slot, v, v_scale, PAGE, HEAD, ALIGNED)


@triton.jit
def rotate(
    starts: tl.tensor, live: tl.tensor, angles: tl.tensor,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rotate a tile of rows in place, and return it. `angles` points at each one's cosines."""
    lane = tl.arange(0, LANES)[None, :]
    pair, partner, first = partners(lane, PAIRS, INTERLEAVED)
    turns = live[:, None] & (lane < 2 * PAIRS)
    own = load_rows(starts, live, HEAD, LANES, ALIGNED)
    other = load_lanes(starts, partner, turns, ALIGNED)
    cos = load_lanes(angles, pair, turns, ALIGNED)
    sin = load_lanes(angles, pair + PAIRS, turns, ALIGNED)
    turned = own.to(tl.float32) * cos + tl.where(first, -other, other) * sin
    rows = tl.where(turns, turned.to(own.dtype), own)
    tl.debug_barrier()  # another warp may still have to read its partner from these rows
    store_rows(starts, live, rows, HEAD, ALIGNED)
    return rows


@triton.jit
def partners(
    lane: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's pair, the pair's other lane, and whether the lane is the first of the two."""
    if INTERLEAVED:
        pair, first, gap = lane // 2, lane % 2 == 0, 1
    else:
        pair, first, gap = lane % PAIRS, lane < PAIRS, PAIRS
    return pair, tl.where(first, lane + gap, lane - gap), first


@triton.jit
def load_lanes(
    starts: tl.tensor, lanes: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Chosen lanes of each row in float32. The compiler widens loads as far as lanes run on."""
    pointers = starts[:, None] + lanes
    if ALIGNED:
        pointers = tl.multiple_of(pointers, [1, 16])
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
