"""Write new keys and values into their slots of a paged cache, quantising them if it is 8-bit."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, bucketed, launcher, program, trimmed
from oracle.targets.pallas.gpu.common import (
    DTYPES,
    column,
    gpu_call,
    lanes_for,
    least_rows,
    load_rows,
    quotient_and_rest,
)
from oracle.targets.pallas.gpu.pool import addressable, restored, store_heads
from oracle.targets.pallas.maths import CACHE_DTYPES, stored

TILE_ELEMENTS = 2048


@kernel(
    "cache_write",
    framework="jax",
    dtypes=DTYPES,
    cache_dtypes=CACHE_DTYPES,
    promises=["deterministic"],
)
@launcher("k_cache", "v_cache")
def gpu_cache_write(
    key: Array,
    value: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> tuple[Array, Array]:
    """The caches with x / scale in each token's slot. They are donated. Negative slots skip."""
    least_tokens, least_pages = least_rows(key) // 4, least_rows(k_cache)
    k, v = write(
        (bucketed(k_cache, least_pages), bucketed(v_cache, least_pages)),
        (bucketed(key, least_tokens), bucketed(value, least_tokens)),
        (k_scale, v_scale),
        bucketed(slots, least_tokens, fill=-1),
    )
    return trimmed(k, k_cache), trimmed(v, v_cache)


@functools.partial(program, donate_argnames="caches")
def write(
    caches: tuple[Array, Array], new: tuple[Array, Array], scales: tuple[Array, Array], slots: Array
) -> tuple[Array, Array]:
    tokens, heads, head_size = new[0].shape
    if tokens == 0:
        return caches
    rows = max(1, TILE_ELEMENTS // lanes_for(head_size))
    pools = tuple(map(addressable, caches))
    k, v = gpu_call(
        functools.partial(_write, rows=rows, dtype=caches[0].dtype),
        warps=4,
        grid=(pl.cdiv(tokens * heads, rows),),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in pools],
        input_output_aliases={0: 0, 1: 1},
    )(pools, new, scales, slots)
    return restored(k, caches[0]), restored(v, caches[1])


def _write(
    _: Ref, new: Ref, scales: Ref, slots: Ref, *caches: Ref, rows: int, dtype: jnp.dtype
) -> None:
    """One program moves a tile of rows, each one head of one token, of both K and V."""
    (tokens, heads, _), (pages, page_size, *_) = new[0].shape, caches[0].shape
    row = pl.program_id(0) * rows + column(rows)
    token, head = quotient_and_rest(row, heads)
    slot = plgpu.load(slots.at[token], mask=token < tokens, other=-1)
    live = slot >= 0
    slot = jnp.where(live, slot, pages * page_size)
    target = *quotient_and_rest(slot, page_size), head
    tiles = [load_rows(ref, (token, head), live) for ref in new]
    for cache, tile, scale in zip(caches, tiles, scales, strict=True):
        store_heads(cache, target, live, stored(tile, scale[...], dtype))
