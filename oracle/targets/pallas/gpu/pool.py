"""Reads and writes a KV pool of any size.

Pallas gives an array of up to 4 GiB signed 32-bit offsets, which wrap in an 8-bit one of over
2 GiB. A kernel therefore gets such a pool as 16-bit words, each of which holds two codes.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import triton as plgpu

from oracle.declare import Unsupported
from oracle.targets.pallas.buckets import Ref
from oracle.targets.pallas.gpu.common import lane_numbers, lanes_for, load_rows, store_rows

WRAPPING_SIZES = range(2**31 + 1, 2**32 + 1)


def addressable(cache: Array) -> Array:
    if cache.dtype.itemsize > 1 or cache.size not in WRAPPING_SIZES:
        return cache
    if cache.shape[-1] % 2:
        raise Unsupported("an 8-bit K or V of 2 to 4 GiB needs an even head size")
    return lax.bitcast_convert_type(cache.reshape(*cache.shape[:-1], -1, 2), jnp.int16)


def restored(pool: Array, like: Array) -> Array:
    """The inverse of `addressable`."""
    return lax.bitcast_convert_type(pool, like.dtype).reshape(like.shape)


def load_heads(pool: Ref, index: tuple[object, ...], live: Array, dtype: jnp.dtype) -> Array:
    """`load_rows`, from a cache of this dtype that has been made `addressable`."""
    if pool.dtype == dtype:
        return load_rows(pool, index, live)
    lane = lane_numbers(lanes_for(2 * pool.shape[-1]))
    mask = live & (lane >> 1 < pool.shape[-1])
    words = plgpu.load(
        pool.at[(*index, lane >> 1)], mask=mask, other=jnp.zeros(mask.shape, pool.dtype)
    )
    codes = words.astype(jnp.int32) >> 8 * (lane & 1)
    return lax.bitcast_convert_type(codes.astype(jnp.int8), dtype)


def store_heads(pool: Ref, index: tuple[object, ...], live: Array, heads: Array) -> None:
    """`store_rows`, to a cache of the dtype of `heads` that has been made `addressable`."""
    if pool.dtype == heads.dtype:
        return store_rows(pool, index, live, heads)
    rows, lanes = heads.shape
    codes = lax.bitcast_convert_type(heads, jnp.int8).astype(jnp.int32) & 0xFF
    words = (codes << 8 * (lane_numbers(lanes) & 1)).reshape(rows, lanes // 2, 2).sum(2)
    word = lane_numbers(lanes // 2)
    mask = live & (word < pool.shape[-1])
    return plgpu.store(pool.at[(*index, word)], words.astype(pool.dtype), mask=mask)
