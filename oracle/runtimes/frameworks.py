"""Tensors as torch, NumPy or JAX takes them, and the devices that each can use."""

from __future__ import annotations

import importlib.util
import itertools
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oracle.declare import UsageError, dtype_name

# JAX keeps the code for every shape it has met, until the process can map no more: Linux allows
# 65,530 mappings. A kernel that buckets its shapes stays far below that, and keeps its programs.
_MAX_MAPPINGS = 30_000
_CALLS_PER_COUNT = 10


class Torch:
    """Arguments are the oracle's own guarded tensors."""

    copies = False  # whether `send` copies a tensor

    def __init__(self, device: str | None) -> None:
        self.device = device or self.best_device()

    def best_device(self) -> str:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"

    @property
    def memory_device(self) -> torch.device:
        """Where the guarded buffers live."""
        return torch.device("xla" if self.device == "tpu" else self.device)

    def missing(self) -> str | None:
        """Why the device cannot be used here, if it cannot."""
        try:
            device = self.memory_device
        except RuntimeError:
            raise UsageError(f'unknown device {self.device!r}; try "cpu" or "cuda"') from None
        try:
            torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError, ImportError):
            return f"it needs a {self.device} device, and there is none here"
        return None

    def device_name(self) -> str:
        if self.device == "cuda":
            return torch.cuda.get_device_name()
        return f"CPU ({platform.machine()})" if self.device == "cpu" else self.device

    def send(self, tensor: Tensor) -> object:
        return tensor.detach()  # the kernel may resize or restride its own alias

    def receive(self, array: object) -> object:
        """A result as a torch tensor. Anything that is not this framework's stays as it is."""
        return array

    def synchronize(self) -> None:
        module = getattr(torch, self.memory_device.type, None)
        if hasattr(module, "synchronize"):
            module.synchronize()  # type: ignore[union-attr]


class NumPy(Torch):
    """Arguments are views of the guarded tensors. 16-bit and 8-bit floats are ml_dtypes'."""

    def best_device(self) -> str:
        return "cpu"

    def missing(self) -> str | None:
        if self.device != "cpu":
            raise UsageError(f'NumPy arrays cannot be on {self.device!r}; use device="cpu"')
        return None

    def send(self, tensor: Tensor) -> np.ndarray:
        import ml_dtypes

        name = dtype_name(tensor.dtype)
        raw = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
        return raw.view(getattr(ml_dtypes, name, None) or np.dtype(name))

    def receive(self, array: object) -> object:
        if not isinstance(array, np.ndarray) or not hasattr(torch, array.dtype.name):
            return array
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        raw = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return raw.view(getattr(torch, array.dtype.name))


class Jax(NumPy):
    """Arguments are copies, so they may be donated, and only returned results count."""

    copies = True

    def __init__(self, device: str | None) -> None:
        self.jax = importlib.import_module("jax")
        self._calls = itertools.count(1)
        super().__init__(device)

    def best_device(self) -> str:
        return self.jax.default_backend().replace("gpu", "cuda")

    @property
    def memory_device(self) -> torch.device:
        return torch.device("cpu")

    def missing(self) -> str | None:
        try:
            self.jax.devices(self.device)
        except RuntimeError:
            return f"it needs a {self.device} device, and JAX has none here"
        return None

    def device_name(self) -> str:
        if self.device == "cpu":
            return super().device_name()
        return self.jax.devices(self.device)[0].device_kind

    def send(self, tensor: Tensor) -> Any:
        return self.jax.device_put(super().send(tensor).copy(), self.jax.devices(self.device)[0])

    def receive(self, array: object) -> object:
        return super().receive(np.array(array) if isinstance(array, self.jax.Array) else array)

    def synchronize(self) -> None:
        self.jax.effects_barrier()
        if next(self._calls) % _CALLS_PER_COUNT == 0 and _mappings() > _MAX_MAPPINGS:
            self.jax.clear_caches()


FRAMEWORKS = {"torch": Torch, "numpy": NumPy, "jax": Jax}


def _mappings() -> int:
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def has_accelerator() -> bool:
    """Whether Triton or Pallas has hardware to run on. Asking starts neither."""
    return has_tpu() or torch.accelerator.is_available()


def has_tpu() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and importlib.util.find_spec("libtpu"))
