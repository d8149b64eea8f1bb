"""Writes to a paged cache: new tokens into their slots, and whole pages."""

from __future__ import annotations

import math

from torch import Tensor

from oracle.declare import DTYPES, UsageError, dtype_name, kernel
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.common import (
    CACHE_DTYPES,
    PROMISES,
    SOURCES,
    caches,
    ceil_div,
    expect,
    is_aligned,
    rows,
)

WRITE = Kernel(SOURCES / "write.cu", "write_cache")
COPY = Kernel(SOURCES / "copy.cu", "copy_pages")
BLOCK = 256
PAGE_AXES = 4  # that `copy_pages` can step along

_WRITES = {
    "dtypes": DTYPES,
    "cache_dtypes": CACHE_DTYPES,
    "promises": (*PROMISES, "batch_invariant"),
}


@kernel("cache_write", **_WRITES)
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
    """cache[slot // page_size, slot % page_size] = x, or x / scale in 8 bits. Slot -1 skips."""
    _write(key, value, k_cache, v_cache, slots, k_scale, v_scale, x_packed=False)


@kernel("cache_write", layout="x_packed", **_WRITES)
def cache_write_x_packed(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """`cache_write` for the layout that V1 and V2 read."""
    _write(key, value, k_cache, v_cache, slots, k_scale, v_scale, x_packed=True)


def _write(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *scales: float,
    x_packed: bool,
) -> None:
    expect("key", key, (None, None, None), DTYPES)
    cache = caches(k_cache, v_cache, key, x_packed=x_packed)
    (tokens, _, head_size), lanes = key.shape, 16 // key.itemsize
    for name, x in (("key", key), ("value", value)):
        expect(name, x, (tokens, cache.heads, head_size), [dtype_name(key.dtype)])
    expect("slots", slots, [tokens], ["int64"])
    aligned = is_aligned(lanes, key, value, k_cache, *([] if x_packed else [v_cache]))
    # An x-packed page has its tokens side by side, and a prefill has consecutive slots.
    abreast = 16 if x_packed else 1
    threads = ceil_div(tokens, abreast) * abreast * cache.heads * ceil_div(head_size, lanes)
    WRITE(
        *(rows(key), rows(value), cache.k, cache.v, slots, tokens, len(k_cache), *scales),
        grid=ceil_div(threads, BLOCK),
        block=BLOCK,
        defines={**cache.defines, "HEADS": cache.heads, "ALIGNED": aligned, "ABREAST": abreast},
    )


@kernel("copy_pages", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PROMISES)
def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """target[j] = source[i] for each pair (i, j), in any layout that has its pages on axis 0.

    With one cache as both, this is a block copy. With two it is a swap, and either may be in
    pinned host memory. The pairs run at once: no target may be another pair's target or source.
    """
    if not source.dim() or (target.dtype, target.shape[1:]) != (source.dtype, source.shape[1:]):
        found = " and ".join(f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (source, target))
        raise UsageError(f"source and target must have pages of one shape and dtype, not {found}")
    expect("pairs", pairs, (None, 2), ["int64"])
    *outer, (row, _, _) = _page_axes(source, target)
    sizes, *strides = zip(*outer, strict=True)
    pools = [
        (x, [x.stride(0) * x.itemsize, *steps])
        for x, steps in zip((source, target), strides, strict=True)
    ]
    word = math.gcd(16, row, *(n for x, steps in pools for n in (x.data_ptr(), *steps)))
    words = math.prod(sizes) * row // word
    if words >= 2**31:
        raise UsageError(f"a page has {words * word:,} bytes, and the limit is {2**31 * word:,}")
    blocks = ceil_div(words, BLOCK)
    COPY(
        *((x, len(x), *(step // word for step in steps)) for x, steps in pools),
        *(pairs.contiguous(), (words, *sizes[1:], row // word), blocks),
        grid=len(pairs) * blocks,
        block=BLOCK,
        defines={"BYTES": word},
    )


def _page_axes(source: Tensor, target: Tensor) -> list[tuple[int, int, int]]:
    """The size and the two strides, in bytes, of a page's axes, joined wherever both are dense.

    The last is a row of adjacent bytes.
    """
    axes = [(source.itemsize, 1, 1)]
    for axis in range(source.dim() - 1, 0, -1):
        size, (inner, *steps) = source.shape[axis], axes[0]
        one, other = (x.stride(axis) * x.itemsize for x in (source, target))
        if size == 1 or [one, other] == [inner * step for step in steps]:
            axes[0] = (inner * size, steps[0], steps[1])
        else:
            axes.insert(0, (size, one, other))
    if len(axes) > PAGE_AXES:
        raise UsageError(f"a page has gaps on {len(axes) - 1} axes; the limit is {PAGE_AXES - 1}")
    return [(1, 0, 0)] * (PAGE_AXES - len(axes)) + axes
