"""Which addresses an interpreted launch may touch, and what to say when it strays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from traceback import FrameSummary
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

watched: ContextVar[Mapping[str, torch.Tensor] | None] = ContextVar("watched", default=None)


class OutOfBounds(Exception):
    """A load or store outside every buffer. It was stopped before it touched memory."""

    def __init__(self, access: str, buffer: str, offset: int, where: str, source: str) -> None:
        super().__init__(access, buffer, offset, where, source)
        self.access = access  # "load" or "store"; an atomic counts as a store
        self.buffer = buffer  # the nearest tensor
        self.offset = offset  # in elements, from that tensor's first
        self.where = where  # "file.py:LINE"
        self.source = source

    def __str__(self) -> str:
        side = "before the start" if self.offset < 0 else "past the end"
        return (
            f"The {self.access} at {self.where}, `{self.source}`, reaches {side} of"
            f" {self.buffer}, at offset {self.offset}."
        )


class Region(NamedTuple):
    """The addresses [start, end) that may be touched on account of one tensor."""

    start: int
    end: int
    name: str
    tensor: torch.Tensor

    def distance(self, address: int) -> int:
        return max(self.start - address, address - self.end + 1, 0)


def span(name: str, tensor: torch.Tensor) -> Region:
    """From a tensor's first element to its last, with any gaps that its strides leave."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return Region(tensor.data_ptr(), tensor.data_ptr() + size, name, tensor)


def storage(name: str, tensor: torch.Tensor) -> Region:
    """The whole allocation behind a tensor."""
    memory = tensor.untyped_storage()
    return Region(memory.data_ptr(), memory.data_ptr() + memory.nbytes(), name, tensor)


class Bounds:
    """The spans of the watched buffers, and the storages of a launch's other arguments."""

    def __init__(
        self,
        buffers: Mapping[str, torch.Tensor],
        arguments: Iterable[tuple[str, torch.Tensor]],
        locate: Callable[[], FrameSummary],
    ) -> None:
        self.guarded = [storage(*each) for each in buffers.items()]
        others = [storage(*each) for each in arguments]
        self.regions = [span(*each) for each in buffers.items()] + [
            own for own in others if all(ours.distance(own.start) for ours in self.guarded)
        ]
        self.locate = locate
        # Set once the kernel makes a pointer from an integer: it may then rightly reach tensors
        # that are no arguments, so only the guard zones remain forbidden.
        self.indirect = False

    def check(self, access: str, addresses: np.ndarray, mask: np.ndarray, width: int) -> None:
        """Raise unless `width` bytes are allowed at each address that the mask selects."""
        addresses = addresses if mask.all() else addresses[mask]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max()) + width
        for start, end, _, _ in self.regions:
            if start <= low and high <= end:
                return
        stray = addresses[~_within(self.regions, addresses, width)]
        if self.indirect:
            stray = stray[_within(self.guarded, stray, 1)]
        if stray.size and self.regions:
            raise self._accuse(access, int(stray[0]))

    def _accuse(self, access: str, address: int) -> OutOfBounds:
        def remoteness(region: Region) -> tuple[bool, int]:
            elsewhere = storage(region.name, region.tensor).distance(address) > 0
            return elsewhere, region.distance(address)

        _, _, name, tensor = min(self.regions, key=remoteness)
        offset = (address - tensor.data_ptr()) // tensor.element_size()
        frame = self.locate()
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return OutOfBounds(access, name, offset, where, frame.line or "")


def _within(regions: Iterable[Region], addresses: np.ndarray, width: int) -> np.ndarray:
    inside = np.zeros(addresses.shape, bool)
    for start, end, _, _ in regions:
        inside |= (addresses >= start) & (addresses <= end - width)
    return inside
