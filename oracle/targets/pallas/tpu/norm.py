"""RMS norm of each head of the queries and keys."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, by_rows, launcher, program
from oracle.targets.pallas.maths import normalised
from oracle.targets.pallas.tpu.common import OPTIONS, tpu_call

ROWS = 512


@kernel("qk_norm", **OPTIONS)
@launcher()
def tpu_qk_norm(
    q: Array, k: Array, q_weight: Array, k_weight: Array, *, eps: float, k_eps: float
) -> tuple[Array, Array]:
    """x / sqrt(mean(x^2) + eps) * weight for q and k, computed in float32 and rounded once."""
    return by_rows(normalise, q, q_weight, eps), by_rows(normalise, k, k_weight, k_eps)


@program
def normalise(x: Array, weight: Array, eps: Array) -> Array:
    tile = pl.BlockSpec((ROWS, x.shape[1]), lambda index: (index, 0))
    return tpu_call(
        _normalise,
        *(x, weight[None], jnp.array([eps], jnp.float32)),
        grid=(pl.cdiv(len(x), ROWS),),
        in_specs=[tile, pl.BlockSpec(), pl.BlockSpec(memory_space=pltpu.SMEM)],
        out_specs=tile,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
    )


def _normalise(x: Ref, weight: Ref, eps: Ref, out: Ref) -> None:
    out[...] = normalised(x[...], weight[...], eps[0], x.shape[1])
