"""RMS norm of each head of the queries and keys."""

import functools

import jax
from jax.experimental import pallas as pl

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, by_rows, launcher, program
from oracle.targets.pallas.gpu.common import (
    DTYPES,
    column,
    gpu_call,
    lanes_for,
    load_rows,
    store_rows,
)
from oracle.targets.pallas.maths import normalised

TILE_ELEMENTS = 4096


@kernel("qk_norm", framework="jax", dtypes=DTYPES, promises=["deterministic"])
@launcher()
def gpu_qk_norm(
    q: Array, k: Array, q_weight: Array, k_weight: Array, *, eps: float, k_eps: float
) -> tuple[Array, Array]:
    """x / sqrt(mean(x^2) + eps) * weight for q and k, computed in float32 and rounded once."""
    return by_rows(normalise, q, q_weight, eps), by_rows(normalise, k, k_weight, k_eps)


@program
def normalise(x: Array, weight: Array, eps: Array) -> Array:
    rows = max(1, TILE_ELEMENTS // lanes_for(x.shape[1]))
    return gpu_call(
        functools.partial(_normalise, rows=rows),
        warps=4,
        grid=(pl.cdiv(len(x), rows),),
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
    )(x, weight, eps)


def _normalise(x: Ref, weight: Ref, eps: Ref, out: Ref, *, rows: int) -> None:
    count, head_size = x.shape
    row = pl.program_id(0) * rows + column(rows)
    tile, gain = load_rows(x, (row,), row < count), load_rows(weight, (), column(1) == 0)
    store_rows(out, (row,), row < count, normalised(tile, gain, eps[...], head_size))
