"""The state of the process while a kernel runs: its heap, its limits, torch's defaults."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from oracle.core.memory import Memory
from oracle.runtimes import card

_M_PERTURB = -6  # glibc fills new blocks with the complement of this parameter's low byte
_libc = ctypes.CDLL(None)
_mallopt = getattr(_libc, "mallopt", lambda *_: None)
_ROOM = 2**30
_ALLOWANCE = 336 * 2**20
_ALLOWANCE_PER_THREAD = 48 * 2**20  # a stack, and a BLAS buffer


class Defaults:
    """torch's default dtype and device as the target set them. They hold only while it runs."""

    def __init__(self) -> None:
        self._take()

    def _take(self) -> None:
        self.dtype, self.device = torch.get_default_dtype(), torch.get_default_device()
        torch.set_default_dtype(torch.float32)
        if self.device.type != "cpu":
            torch.set_default_device(None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        torch.set_default_dtype(self.dtype)
        if self.device.type != "cpu":
            torch.set_default_device(self.device)
        try:
            yield
        finally:
            self._take()


@contextlib.contextmanager
def poisoned_heap(memory: Memory) -> Iterator[None]:
    """Make what the kernel allocates hold NaN, and never a right answer from earlier."""
    first = next(iter(memory.tensors.values()), None)
    if memory.device.type == "cuda" and not card.unreachable():
        if "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ:  # as under the sanitizer
            card.soil(memory.poison)
    elif first is not None and first.is_cuda and first.numel() < 2**26:
        # The blocks that results shaped like the first argument would be given.
        size = first.numel() * first.itemsize
        held = [first.new_full((size,), memory.poison, dtype=torch.uint8) for _ in range(3)]
        held.clear()
    _mallopt(_M_PERTURB, 0x1FF ^ memory.poison if memory.device.type == "cpu" else 0)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def footprint(device: torch.device) -> int:
    """The bytes that this process holds, on the device and off it."""
    return _mapped() + (torch.cuda.memory_allocated() if device.type == "cuda" else 0)


def has_room(device: torch.device) -> bool:
    """Whether far more can be allocated than a small case has any use for."""
    try:
        torch.empty(_ROOM, dtype=torch.uint8, device=device)
    except (MemoryError, RuntimeError):
        return False
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return True


def flush_c_streams() -> None:
    """What C code prints to a file would otherwise wait in its buffer."""
    _libc.fflush(None)


def _mapped() -> int:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return 0


@contextlib.contextmanager
def capped() -> Iterator[None]:
    """A kernel that copies a whole huge pool runs out of memory, and the machine does not."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if before[0] == resource.RLIM_INFINITY and (mapped := _mapped()):
        allowance = _ALLOWANCE + _ALLOWANCE_PER_THREAD * torch.get_num_threads()
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + allowance, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def visible_devices() -> str:
    """The variable that picks GPUs. On ROCm, HIP's takes precedence over CUDA's if it is set."""
    hip = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
    return "HIP_VISIBLE_DEVICES" if hip else "CUDA_VISIBLE_DEVICES"


def same_gpus() -> list[str]:
    """The GPUs of the same model as the first, as that variable names them."""
    models = [torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]
    visible = os.environ.get(visible_devices())
    names = visible.split(",") if visible else map(str, range(len(models)))
    return [name for name, model in zip(names, models, strict=False) if model == models[0]]
