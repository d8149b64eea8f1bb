# mypy: ignore-errors
"""Arrays for a torch kernel."""

import mmap

import torch

DEVICE = "cpu"


def allocate(count, dtype, lazy=False):
    """All bits set, which is NaN or -1. Lazy memory is zero, and on a CPU costs what is touched."""
    dtype = getattr(torch, dtype)
    if lazy and DEVICE == "cpu":
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags), dtype=dtype)
    memory = torch.empty(count, dtype=dtype, device=DEVICE)
    bits(memory)[...] = 0 if lazy else -1
    return memory


def strided(memory, shape, strides, start):
    return memory.as_strided(shape, strides, start)


def bits(array):
    return array.view(getattr(torch, f"int{8 * array.itemsize}"))


def from_numbers(numbers, dtype):
    wide = torch.float64 if "float" in dtype else torch.int64
    return torch.tensor(numbers, dtype=wide).to(getattr(torch, dtype)).to(DEVICE)


def from_bytes(raw, dtype):
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, dtype)).to(DEVICE)


def copy(array):
    return array.clone()


def address(array):
    return array.data_ptr()


def as_float64(array):
    return array.double()


def where(mask):
    return mask.nonzero()


def send(array):
    return array.detach()


def receive(result):
    """The result as an array, or None if it is not one of this framework's."""
    return result.detach().to(DEVICE) if isinstance(result, torch.Tensor) else None


def synchronize():
    torch.set_grad_enabled(False)
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
