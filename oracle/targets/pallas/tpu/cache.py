"""The sliced cache update: one copy for each run of a sequence's new tokens within a page."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, bucketed, launcher, program, trimmed
from oracle.targets.pallas.maths import CACHE_DTYPES, stored
from oracle.targets.pallas.tpu.common import (
    IN_HBM,
    OPTIONS,
    as_bits,
    as_slots,
    await_copies,
    bucketed_rows,
    start_copy,
    tpu_call,
    widened,
)


@kernel("cache_write", layout="tpu", cache_dtypes=CACHE_DTYPES, **OPTIONS)
@launcher("kv_cache")
def tpu_cache_write(
    key: Array,
    value: Array,
    kv_cache: Array,
    slices: Array,
    num_slices_tensor: Array,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Array:
    """The cache with x / scale in the slots of the first `num_slices` slices. It is donated."""
    if len(key) == 0:
        return kv_cache
    slots = as_slots(kv_cache)
    pairs = key.__array_namespace__().stack([key, value], 2)
    new = widened(pairs.reshape(len(key), slots.shape[1], -1), slots.shape[2])
    runs = bucketed(slices.T.reshape(-1), 2**14, fill=0)
    cache, new = bucketed_rows(slots, 2**22), bucketed_rows(new, 2**19)
    written = write(cache, new, runs, num_slices_tensor, k_scale, v_scale)
    return trimmed(written, slots).reshape(kv_cache.shape)


@functools.partial(program, donate_argnames="cache")
def write(
    cache: Array, new: Array, runs: Array, count: Array, k_scale: Array, v_scale: Array
) -> Array:
    scales = jnp.where(jnp.arange(new.shape[1])[:, None] % 2, v_scale, k_scale)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        in_specs=[IN_HBM, IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.SemaphoreType.DMA],
    )
    source, target = as_bits(stored(new, scales, cache.dtype)), as_bits(cache)
    return tpu_call(
        _write,
        *(runs, count, source, target),
        grid_spec=grid,
        out_shape=jax.ShapeDtypeStruct(target.shape, target.dtype),
        input_output_aliases={3: 0},
    ).view(cache.dtype)


def _write(runs: Ref, count: Ref, new: Ref, _: Ref, cache: Ref, arrived: Ref) -> None:
    """All the copies are in flight at once."""

    def copy(index: Array, rows: Array) -> Array:
        slot, row, length = (runs[3 * index + field] for field in range(3))
        pl.when(length > 0)(lambda: start_copy(new, row, cache, slot, length, arrived))
        return rows + length

    rows = jax.lax.fori_loop(0, count[0], copy, jnp.int32(0))
    pl.when(rows > 0)(lambda: await_copies(new, rows, arrived))
