"""Pads the arrays of small calls to a few sizes, so that JAX compiles seldom.

JAX compiles for every shape, and a pad on the device is one more program for each. So a small call
is padded on the host. An engine buckets its own batches and has one large pool: its calls, and any
call under `jax.jit`, are not padded and stay on the device.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Array = Any  # JAX's, or NumPy's while a small call is on the host
Ref = Any  # a kernel's view of an array
Launch = Callable[..., Array]

SMALL_CALL_BYTES = 64 * 2**20
GROWTH = 8  # from one bucket to the next
_HASTE = {  # together they make an interpreted kernel compile five times as fast
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def launcher(*donated: str) -> Callable[[Launch], Launch]:
    """Give a function NumPy arrays if its call is small, and otherwise jit it."""

    def wrap(function: Launch) -> Launch:
        whole = jax.jit(function, donate_argnames=donated)

        @functools.wraps(function)
        def launch(*args: object, **kwargs: object) -> Array:
            arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, jax.Array)]
            if not arrays or not _small(arrays):
                return whole(*args, **kwargs)
            args, kwargs = jax.device_get((args, kwargs))
            with jax.default_device(arrays[0].device):
                return jax.device_put(function(*args, **kwargs))

        return launch

    return wrap


def program(function: Launch, **options: object) -> Launch:
    """`jax.jit`. A small call on the CPU is interpreted, and its code is not worth optimising."""
    usual = jax.jit(function, **options)
    hasty = functools.cache(lambda: jax.jit(function, compiler_options=_haste(), **options))

    def run(*args: object) -> Array:
        small = isinstance(jax.tree.leaves(args)[0], np.ndarray)
        return (hasty() if small and jax.default_backend() == "cpu" else usual)(*args)

    return run


def bucketed(x: Array, *least: int, fill: int | None = None) -> Array:
    """x with its first axes padded to buckets, of which the smallest are `least`.

    Without a `fill` all bits are set. That is NaN, so a kernel that uses the padding is found out.
    """
    if not isinstance(x, np.ndarray):
        return x
    shape = (*map(_bucket, x.shape, least), *x.shape[len(least) :])
    padded = np.full(shape, -1 if fill is None else fill, f"i{x.itemsize}").view(x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def trimmed(result: Array, like: Array) -> Array:
    """A result without the rows that `bucketed` added to `like`."""
    return (np.asarray(result) if isinstance(like, np.ndarray) else result)[: len(like)]


def by_rows(function: Callable[..., Array], x: Array, *others: object) -> Array:
    """`function` of x as [rows, last axis], so that all numbers of heads share a program."""
    if x.size == 0:
        return x
    rows = x.reshape(-1, x.shape[-1])
    return trimmed(function(bucketed(rows, 1024), *others), rows).reshape(x.shape)


def _bucket(size: int, least: int) -> int:
    return max(least, 1) if size <= max(least, 1) else _bucket(size, max(least, 1) * GROWTH)


def _small(arrays: list[Array]) -> bool:
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return not traced and sum(x.nbytes for x in arrays) <= SMALL_CALL_BYTES


@functools.cache
def _haste() -> dict[str, int]:
    """The options that this version of XLA knows."""
    known = {}
    for name, value in _HASTE.items():
        with contextlib.suppress(RuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known
