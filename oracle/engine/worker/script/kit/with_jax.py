# mypy: ignore-errors
"""What differs from NumPy for a JAX kernel."""

import functools

import jax
import numpy as np

DEVICE = "cpu"


def sent(arguments):
    def send(x):
        return jax.device_put(x.copy(), jax.devices(DEVICE)[0]) if type(x) is np.ndarray else x

    return jax.tree.map(send, arguments)


def finished(returned):
    jax.effects_barrier()
    return jax.block_until_ready(returned)


def poisoned(shape, dtype, byte):
    return sent(np.full((*shape, np.dtype(dtype).itemsize), byte, np.uint8).view(dtype)[..., 0])


def interpret_pallas(for_tpu):
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu

    mode = tpu.InterpretParams() if for_tpu and hasattr(tpu, "InterpretParams") else True
    pallas.pallas_call = functools.partial(pallas.pallas_call, interpret=mode)
