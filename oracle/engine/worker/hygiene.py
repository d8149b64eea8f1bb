"""The state of the process while a kernel runs: its heap, its limits, torch's defaults."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import os
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from oracle.core.buffer import POISON
from oracle.core.memory import Memory

_M_PERTURB = -6  # glibc fills new blocks with the complement of this parameter's low byte
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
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
    if first is not None and first.is_cuda and first.numel() < 2**26:
        # The blocks that results shaped like the first argument would be given.
        size = first.numel() * first.itemsize
        held = [first.new_full((size,), POISON, dtype=torch.uint8) for _ in range(3)]
        held.clear()
    _mallopt(_M_PERTURB, 0x100 if memory.device.type == "cpu" else 0)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


@contextlib.contextmanager
def capped() -> Iterator[None]:
    """A kernel that copies a whole huge pool runs out of memory, and the machine does not."""
    before, status = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/statm")
    if before[0] == resource.RLIM_INFINITY and status.exists():
        mapped = int(status.read_text().split()[5]) * resource.getpagesize()
        allowance = _ALLOWANCE + _ALLOWANCE_PER_THREAD * torch.get_num_threads()
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + allowance, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def gpu_turn() -> Iterator[None]:
    """One process of this user at a time on a GPU, which then gives its memory back."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    with Path(tempfile.gettempdir(), f"kernel-oracle-{os.getuid()}-{gpu}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            gc.collect()  # a failure's traceback holds the buffers in a cycle
            with contextlib.suppress(RuntimeError):  # after a device fault
                torch.cuda.empty_cache()
