# mypy: ignore-errors
"""Arrays for a NumPy kernel."""

import importlib
import mmap

import numpy as np


def numpy_dtype(name):
    narrow = name.startswith(("bfloat", "float8"))
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if narrow else name)


def allocate(count, dtype, lazy=False):
    """All bits set, which is NaN or -1. Lazy memory is zero, and costs only what is touched."""
    size = count * numpy_dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    raw = mmap.mmap(-1, size, flags) if lazy else bytearray(b"\xff") * size
    return np.frombuffer(raw, np.uint8).view(numpy_dtype(dtype))


def strided(memory, shape, strides, start):
    steps = [stride * memory.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(bits(memory)[start:], shape, steps).view(memory.dtype)


def bits(array):
    return array.view(f"i{array.itemsize}")


def from_numbers(numbers, dtype):
    return np.array(numbers, float if "float" in dtype else int).astype(numpy_dtype(dtype))


def from_bytes(raw, dtype):
    return np.frombuffer(raw, np.uint8).view(numpy_dtype(dtype))


def copy(array):
    return np.array(array)


def address(array):
    return array.ctypes.data


def as_float64(array):
    return array.astype(float)


def where(mask):
    return np.argwhere(mask)


def send(array):
    return array.view()


def receive(result):
    """The result as an array, or None if it is not one of this framework's."""
    return result if isinstance(result, np.ndarray) else None


def synchronize():
    np.seterr(all="ignore")
