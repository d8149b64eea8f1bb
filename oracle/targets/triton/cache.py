"""Write new keys and values into their slots of a paged cache, quantising them if it is 8-bit."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from oracle.declare import kernel
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    is_aligned,
    lanes_for,
    load_rows,
    store_rows,
    unspecialised_jit,
)

TILE_ELEMENTS = 2048


@kernel("cache_write", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=["deterministic"])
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
    tokens, heads, head_size = key.shape
    if tokens == 0:
        return
    lanes = lanes_for(head_size)
    rows = max(1, TILE_ELEMENTS // lanes)
    write[(triton.cdiv(tokens * heads, rows),)](
        *(key, *key.stride()[:2]),
        *(value, *value.stride()[:2]),
        *(k_cache, *k_cache.stride()[:3]),
        *(v_cache, *v_cache.stride()[:3]),
        *(slots, tokens, float(k_scale), float(v_scale)),
        HEADS=heads,
        PAGE=k_cache.shape[1],
        ROWS=rows,
        HEAD=head_size,
        LANES=lanes,
        ALIGNED=is_aligned(key, value, k_cache, v_cache),
    )


@unspecialised_jit
def write(
    key: tl.tensor, key_token_stride: tl.int64, key_head_stride: tl.int64,
    value: tl.tensor, value_token_stride: tl.int64, value_head_stride: tl.int64,
    k_cache: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    v_cache: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    slots: tl.tensor, tokens: tl.int32, k_scale: tl.float32, v_scale: tl.float32,
    HEADS: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program moves a tile of rows, each one head of one token, of both K and V."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    slot = tl.load(slots + token, token < tokens, other=-1)
    live, page, offset = slot >= 0, slot // PAGE, slot % PAGE

    key += token * key_token_stride + head * key_head_stride
    value += token * value_token_stride + head * value_head_stride
    k = stored(load_rows(key, live, HEAD, LANES, ALIGNED), k_scale, k_cache.dtype.element_ty)
    v = stored(load_rows(value, live, HEAD, LANES, ALIGNED), v_scale, v_cache.dtype.element_ty)
    k_cache += page * k_page_stride + offset * k_row_stride + head * k_head_stride
    v_cache += page * v_page_stride + offset * v_row_stride + head * v_head_stride
    store_rows(k_cache, live, k, HEAD, ALIGNED)
    store_rows(v_cache, live, v, HEAD, ALIGNED)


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
