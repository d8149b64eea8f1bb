# mypy: ignore-errors
"""Arrays for a NumPy kernel."""

import base64
import mmap
import zlib

import ml_dtypes  # noqa: F401 (for scripts)
import numpy as np


def fill(array, values):
    """Repeats the values along each axis until the array is full."""
    tile = np.array(values)
    for axis in range(-tile.ndim, 0):
        tile = tile.take(range(array.shape[axis]), axis, mode="wrap")
    array[...] = tile


def unpack(array, text):
    raw = zlib.decompress(base64.b64decode(text))
    array[...] = np.frombuffer(raw, np.uint8).view(array.dtype).reshape(array.shape)


def lazy(count, dtype):
    """Zeros, which cost only the pages that are touched."""
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    raw = mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags)
    return np.frombuffer(raw, np.uint8).view(dtype)


def strided(memory, shape, strides, start):
    steps, raw = [each * memory.itemsize for each in strides], memory.view(f"i{memory.itemsize}")
    return np.lib.stride_tricks.as_strided(raw[start:], shape, steps).view(memory.dtype)


def poisoned(shape, dtype, byte):
    return np.full((*shape, np.dtype(dtype).itemsize), byte, np.uint8).view(dtype)[..., 0]
