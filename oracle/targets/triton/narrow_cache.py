"""Write keys, and values that may be narrower, into their slots of a paged cache."""

import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.cache import store_slots
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    ROW_PROMISES,
    load_rows,
    require_shapes,
    row_sizes,
    rows_of,
    tiles_of,
    unspecialised_jit,
)


@kernel("cache_write", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=ROW_PROMISES)
def narrow_cache_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    *,
    value_size: int, k_scale: float = 1.0, v_scale: float = 1.0,
) -> None:  # fmt: skip
    """`cache_write` in one launch for K and one for V, each with tiles that suit its heads."""
    require_shapes(key=(key, (-1, -1, -1)), k_cache=(k_cache, (-1, -1, *key.shape[1:])))
    require_shapes(
        value=(value, (*key.shape[:2], value_size)),
        v_cache=(v_cache, (-1, *k_cache.shape[1:3], value_size)),
        slots=(slots[: len(key)], key.shape[:1]),
    )
    for x, cache, scale in (key, k_cache, k_scale), (value, v_cache, v_scale):
        sizes = row_sizes(x, cache)
        write_one[(tiles_of(x, sizes["ROWS"]),)](
            x, *x.stride()[:2], cache, *cache.stride()[:3], float(scale), slots, len(x),
            HEADS=x.shape[1], PAGE=cache.shape[1], **sizes,
        )  # fmt: skip


@unspecialised_jit
def write_one(
    x: tl.tensor, token_stride: tl.int64, head_stride: tl.int64,
    cache: tl.tensor, page_stride: tl.int64, row_stride: tl.int64, cache_head_stride: tl.int64,
    scale: tl.float32, slots: tl.tensor, tokens: tl.int32,
    HEADS: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    token, head, live = rows_of(tl.program_id(0), tokens, HEADS, ROWS)
    slot = tl.load(slots + token, live, other=-1)
    rows = load_rows(x + token * token_stride + head * head_stride, live, HEAD, LANES, ALIGNED)
    cache += head * cache_head_stride
    store_slots(cache, page_stride, row_stride, slot, rows, scale, PAGE, HEAD, ALIGNED)
