"""libtpu's compiler finds what does not fit a TPU. No TPU is needed."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.runtimes import compiled, tpu_compile
from oracle.runtimes.interpreters import Fault

X = jnp.arange(8 * 128, dtype=jnp.float32).reshape(8, 128)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def test_the_tpu_compiler_finds_a_table_that_overflows_scalar_memory():
    def first_entry(table):
        def body(table, out):
            out[...] = jnp.full(X.shape, table[0], X.dtype)

        grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(1,))
        return pl.pallas_call(body, LIKE_X, grid_spec=grid)(table)

    with pytest.raises(Fault, match=r"does not fit in the memory of a TPU v5e.*smem") as caught:
        tpu_compile.for_chips(first_entry, jnp.zeros(2**19, jnp.int32))
    assert (caught.value.symptom, compiled.chips) == ("tpu-memory", set())
    tpu_compile.for_chips(first_entry, jnp.zeros(2**17, jnp.int32))
    assert compiled.chips == {"v5e", "v6e"}


def test_the_tpu_compiler_finds_a_buffer_that_overflows_vector_memory():
    def body(source, target, spare):
        spare[0] = source[...]
        target[...] = spare[0]

    def launch(x):
        spare = pltpu.VMEM((40_000, *X.shape), X.dtype)
        return pl.pallas_call(body, LIKE_X, scratch_shapes=[spare])(x)

    with pytest.raises(Fault, match=r"does not fit in the memory of a TPU v5e.*vmem"):
        tpu_compile.for_chips(launch, X)
