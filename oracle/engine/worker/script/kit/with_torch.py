# mypy: ignore-errors
"""Arrays for a torch kernel."""

import base64
import mmap
import zlib

import torch

DEVICE = "cpu"


# A script has these three written out where they do nothing: see `Setting`.
def as_array(result):
    return torch.as_tensor(result)


def sent(arguments):
    return arguments


def finished(returned):
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    return returned


def fill(tensor, values):
    """Repeats the values along each axis until the tensor is full."""
    tile = torch.tensor(values, dtype=torch.float64 if tensor.is_floating_point() else torch.int64)
    for axis in range(-tile.dim(), 0):
        tile = tile.index_select(axis, torch.arange(tensor.shape[axis]) % tile.shape[axis])
    tensor.copy_(tile)


def unpack(tensor, text):
    raw = bytearray(zlib.decompress(base64.b64decode(text)))
    tensor.copy_(torch.frombuffer(raw, dtype=tensor.dtype).view(tensor.shape))


def lazy(count, dtype):
    """Zeros, which on a CPU cost only the pages that are touched."""
    if DEVICE != "cpu":
        return torch.zeros(count, dtype=dtype, device=DEVICE)
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags), dtype=dtype)


def poisoned(shape, dtype, byte):
    dtype = getattr(torch, str(getattr(dtype, "__name__", dtype)).removeprefix("torch."))
    raw = torch.full((*shape, dtype.itemsize), byte, dtype=torch.uint8, device=DEVICE)
    return raw.view(dtype)[..., 0]
