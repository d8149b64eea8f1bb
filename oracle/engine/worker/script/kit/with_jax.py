# mypy: ignore-errors
"""What differs from NumPy for a JAX kernel."""

import functools

import jax
import numpy as np

DEVICE = "cpu"


def send(array):
    return jax.device_put(array.copy(), jax.devices(DEVICE)[0])


def receive(result):
    """The result as an array, or None if it is not one of this framework's."""
    return np.array(result) if isinstance(result, jax.Array | np.ndarray) else None


def synchronize():
    np.seterr(all="ignore")
    jax.effects_barrier()


def interpret_pallas(for_tpu):
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu

    mode = tpu.InterpretParams() if for_tpu and hasattr(tpu, "InterpretParams") else True
    pallas.pallas_call = functools.partial(pallas.pallas_call, interpret=mode)
