"""Write new keys and values into their slots of a paged cache, quantising them if it is 8-bit."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from oracle.declare import kernel
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    ROW_PROMISES,
    load_rows,
    overlapping,
    require_shapes,
    row_sizes,
    rows_of,
    store_rows,
    take_turn,
    tiles_of,
    unspecialised_jit,
)


@kernel("cache_write", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=ROW_PROMISES)
def cache_write(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """cache[slot // page_size, slot % page_size] = x / scale, in place. Negative slots skip."""
    require_shapes(key=(key, (-1, -1, -1)))
    require_cache(key, value, k_cache, v_cache, slots)
    sizes = row_sizes(key, value, k_cache, v_cache)
    write[(tiles_of(key, sizes["ROWS"]),)](
        key, *key.stride()[:2], value, *value.stride()[:2],
        k_cache, *k_cache.stride()[:3], float(k_scale),
        v_cache, *v_cache.stride()[:3], float(v_scale),
        slots, len(key),
        HEADS=key.shape[1], PAGE=k_cache.shape[1], **sizes, **overlapping(key.device),
    )  # fmt: skip


def require_cache(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> None:
    require_shapes(
        value=(value, key.shape),
        k_cache=(k_cache, (-1, -1, *key.shape[1:])),
        v_cache=(v_cache, (-1, *k_cache.shape[1:])),
        slots=(slots[: len(key)], key.shape[:1]),
    )


@unspecialised_jit
def write(
    key: tl.tensor, key_token_stride: tl.int64, key_head_stride: tl.int64,
    value: tl.tensor, value_token_stride: tl.int64, value_head_stride: tl.int64,
    k_cache: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    k_scale: tl.float32,
    v_cache: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    v_scale: tl.float32,
    slots: tl.tensor, tokens: tl.int32,
    HEADS: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program moves a tile of rows of both K and V. No load waits for another."""
    take_turn(OVERLAP)
    token, head, live = rows_of(tl.program_id(0), tokens, HEADS, ROWS)
    slot = tl.load(slots + token, live, other=-1)
    key += token * key_token_stride + head * key_head_stride
    value += token * value_token_stride + head * value_head_stride
    k, v = load_rows(key, live, HEAD, LANES, ALIGNED), load_rows(value, live, HEAD, LANES, ALIGNED)
    k_cache += head * k_head_stride
    v_cache += head * v_head_stride
    store_slots(k_cache, k_page_stride, k_row_stride, slot, k, k_scale, PAGE, HEAD, ALIGNED)
    store_slots(v_cache, v_page_stride, v_row_stride, slot, v, v_scale, PAGE, HEAD, ALIGNED)


@triton.jit
def store_slots(
    cache: tl.tensor, page_stride: tl.tensor, row_stride: tl.tensor, slot: tl.tensor,
    rows: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Put each row whose slot is not negative there. `cache` points at each row's head."""
    starts = cache + slot // PAGE * page_stride + slot % PAGE * row_stride
    store_rows(starts, slot >= 0, stored(rows, scale, cache.dtype.element_ty), HEAD, ALIGNED)


@triton.jit
def stored(x: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """x as the cache holds it. In 8 bits that is the code nearest to x / scale, saturating."""
    if DTYPE.primitive_bitwidth == 8:
        x = tl.div_rn(x.to(tl.float32), scale)  # plain division is approximate
        if DTYPE.is_int():
            x = tl.where(x == x, tl.clamp(libdevice.round(x), -128.0, 127.0), 0.0)
        else:
            MOST: tl.constexpr = 448.0 if DTYPE.is_fp8e4nv() else 57344.0
            x = tl.clamp(x, -MOST, MOST, propagate_nan=tl.PropagateNan.ALL)
    return x.to(DTYPE)
