"""How the GPU's kernels are launched, and how they address rows."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from oracle.targets.pallas.buckets import Ref

DTYPES = ("bfloat16", "float16", "float32")


def gpu_call(
    body: Callable[..., None], warps: int, stages: int = 1, **options: object
) -> Callable[..., Array]:
    """`pl.pallas_call`, in which every program sees the whole of each array."""
    parameters = plgpu.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(body, compiler_params=parameters, interpret=not _on_gpu(), **options)


def quotient_and_rest(count: Array, divisor: int) -> tuple[Array, Array]:
    """For counts, which need none of the sign handling of `//`."""
    return lax.div(count, divisor), lax.rem(count, divisor)


def least_rows(x: Array) -> int:
    """The smallest bucket of x's first axis. Padding is cheap on a card, and dear without one."""
    return (2**22 if _on_gpu() else 2**15) // math.prod(x.shape[1:])


def lanes_for(head_size: int) -> int:
    """The width of a tile that holds one head: a power of two, and enough for a tensor core."""
    return max(16, pl.next_power_of_2(head_size))


def column(rows: int) -> Array:
    """0, 1, ... as [rows, 1]."""
    return lax.broadcasted_iota(jnp.int32, (rows, 1), 0)


def lane_numbers(lanes: int) -> Array:
    """0, 1, ... as [1, lanes]."""
    return lax.broadcasted_iota(jnp.int32, (1, lanes), 1)


def load_rows(ref: Ref, index: tuple[object, ...], live: Array) -> Array:
    """[rows, lanes] from indices [rows, 1]. Rows that are not live give 0, whatever they hold."""
    lane, mask = _lanes(ref, live)
    return plgpu.load(ref.at[(*index, lane)], mask=mask, other=jnp.zeros(mask.shape, ref.dtype))


def store_rows(ref: Ref, index: tuple[object, ...], live: Array, rows: Array) -> None:
    """The interpreter writes masked elements back, so their index must be no live row's."""
    lane, mask = _lanes(ref, live)
    plgpu.store(ref.at[(*index, lane)], rows.astype(ref.dtype), mask=mask)


def _lanes(ref: Ref, live: Array) -> tuple[Array, Array]:
    size = ref.shape[-1]
    lane = lane_numbers(lanes_for(size) if size > 1 else 1)
    return lane, live & (lane < size)


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"
