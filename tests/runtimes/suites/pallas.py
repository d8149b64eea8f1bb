"""Pallas calls that ask for no interpreter are given the one that suits them."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.runtimes.interpreters import watch

X = jnp.arange(8 * 128, dtype=jnp.float32).reshape(8, 128)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def test_a_portable_kernel_runs_under_jit():
    def double(source, target):
        target[...] = 2 * source[...]

    assert (jax.jit(pl.pallas_call(double, LIKE_X))(X) == 2 * X).all()


def copy_page(page):
    def body(pages, source, target, done):
        copy = pltpu.make_async_copy(source.at[pages[0]], target, done)
        copy.start()
        copy.wait()

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(1,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(X.shape, lambda *_: (0, 0)),
        scratch_shapes=[pltpu.SemaphoreType.DMA],
    )
    call = pl.pallas_call(body, LIKE_X, grid_spec=grid)
    with watch({}):
        return call(jnp.array([page]), jnp.stack([X, -X])).block_until_ready()


def test_a_tpu_kernel_has_its_bounds_checked_and_a_failure_does_not_linger():
    with pytest.raises(Exception, match=r"(?i)out.of.bounds"):
        copy_page(2)
    assert (copy_page(1) == -X).all()
