"""Guarded memory for a GPU that is laid out and checked on the CPU.

Processes take turns on a GPU, and each wait for a result waits for all the others' turns. Copies
need no turn, so a call that is packed and compared here waits only once: for the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oracle.core.buffer import POISON, Buffer
from oracle.core.memory import Memory

_MOST = 2**22  # bytes of a tensor. Beyond them, the GPU's speed is worth the wait


class MirroredBuffer(Buffer):
    """`bytes` are on the CPU, and `mirror` has their copy on the device."""

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        self.mirror = torch.empty(size, dtype=torch.uint8, device=device)
        return super()._allocate(size, torch.device("cpu"))

    def upload(self) -> None:
        self.mirror.copy_(self.bytes, non_blocking=True)

    def download(self) -> None:
        self.bytes.copy_(self.mirror)

    def holds(self, view: Tensor) -> bool:
        return view.is_cpu and view.untyped_storage().data_ptr() == self.bytes.data_ptr()

    def mirrored(self, view: Tensor) -> Tensor:
        """The same view, of the copy."""
        whole = self.mirror.view(view.dtype)
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())


class MirroredMemory(Memory):
    """Small `tensors` are on the CPU until `seal`, and from then on all are on the device."""

    def begin(self, views: Mapping[str, str], leftover: int = POISON) -> None:
        super().begin(views, leftover)
        self._handed: dict[Tensor, Tensor] = {}

    def _kind_for(self, shape: Sequence[int], dtype: torch.dtype) -> type[Buffer]:
        return MirroredBuffer if math.prod(shape) * dtype.itemsize <= _MOST else Buffer

    def seal(self) -> None:
        if self._handed:  # it is sealed again, after a change on the device
            self._download()
        super().seal()
        for buffer in self._mirrored():
            buffer.upload()
            for view in filter(buffer.holds, self.tensors.values()):
                self._handed[view] = buffer.mirrored(view)
        self.tensors.update({name: self.handed(view) for name, view in self.tensors.items()})

    def handed(self, tensor: Tensor) -> Tensor:
        return self._handed.get(tensor, tensor)

    def changed(self, name: str) -> bool:
        self._download()
        return super().changed(name)

    def harvest(self) -> dict[str, Tensor]:
        self._download()
        try:
            return super().harvest()
        finally:
            for buffer in self._mirrored():
                if any(buffer.holds(region.view) for region in self.regions.values()):
                    buffer.upload()

    def _download(self) -> None:
        for buffer in self._mirrored():
            buffer.download()

    def _mirrored(self) -> list[MirroredBuffer]:
        return [each for each in self.buffers.values() if isinstance(each, MirroredBuffer)]


def memory_on(device: torch.device, kept: dict[str, Buffer]) -> Memory:
    return (MirroredMemory if device.type == "cuda" else Memory)(device, kept)
