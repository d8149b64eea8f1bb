"""All that one call is handed: guarded buffers, and the parts of them that it may write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.core.buffer import FAR, POISON, Buffer, SparseBuffer, SparseScratch, span
from oracle.core.formats import bits, fill_bytes
from oracle.core.violation import Violation


class Region(NamedTuple):
    """`view[index]` may be written, and held `before` when the call began."""

    view: Tensor
    index: Any
    before: Tensor


class Memory:
    """Lays out arguments, and afterwards finds every byte that changed and should not have.

    `kept` holds the scratch buffers that outlive a call.
    """

    def __init__(
        self, device: torch.device, kept: dict[str, Buffer], kind: type[Buffer] = Buffer
    ) -> None:
        self.device = device
        self._kind = kind
        self.tensors: dict[str, Tensor] = {}
        self._kept = kept
        self.buffers: dict[str, Buffer] = {}
        self._scratch: dict[str, Buffer] = {}
        self.begin({})

    def begin(self, views: Mapping[str, str], leftover: int = POISON) -> None:
        """Start on a call. An argument keeps its address from the last one, if it fits."""
        self._views = views
        self.leftover = leftover  # each byte of a scratch buffer
        self.poison = leftover  # each byte of a result before it is written; an op may set another
        self._spare, self.buffers = self.buffers, {}
        self.regions: dict[str, Region] = {}
        self.labels: list[tuple[str, Tensor, Sequence[str]]] = []
        self.tensors.clear()

    def reuse(self, buffers: Mapping[str, Buffer]) -> None:
        """In this call, arguments may also take the addresses of these earlier ones."""
        self._spare |= buffers

    def empty(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        sparse: bool = False,
        poison: int = POISON,
    ) -> Tensor:
        """A poisoned tensor, strided as the case says. A sparse one is zero instead."""
        buffer, view = self._spare.pop(name, None), self._views.get(name, "dense")
        if buffer and _fits(buffer, shape, dtype):
            buffer.clear(poison)
        else:
            kind = SparseBuffer if sparse or _is_far(shape, view) else self._kind_for(shape, dtype)
            buffer = kind(shape, dtype, self.device, view, poison)
        self.buffers[name] = buffer
        self.tensors[name] = buffer.tensor
        return buffer.tensor

    def _kind_for(self, shape: Sequence[int], dtype: torch.dtype) -> type[Buffer]:
        return self._kind

    def result(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor for the kernel to fill."""
        tensor = self.empty(name, shape, dtype, poison=self.poison)
        if isinstance(self.buffers[name], SparseBuffer):
            fill_bytes(tensor, self.poison)
        return tensor

    def put(self, name: str, values: Tensor) -> Tensor:
        tensor = self.empty(name, values.shape, values.dtype)
        bits(tensor).copy_(bits(values), non_blocking=tensor.is_cuda)
        return tensor

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype, zeroed: bool) -> Tensor:
        """A buffer of the kernel's own: poisoned now or, if `zeroed`, cleared once and kept."""
        name = f"scratch {name!r}"
        buffer = (self._kept if zeroed else self._scratch).get(name)
        if not buffer or not _fits(buffer, shape, dtype):
            view = "dense" if zeroed else self._views.get("scratch", "dense")
            kind = SparseScratch if _is_far(shape, view) else self._kind
            buffer = kind(shape, dtype, self.device, view)
            if zeroed:
                self._kept[name] = buffer
                bits(buffer.tensor).zero_()
        if not zeroed:
            fill_bytes(buffer.tensor, self.leftover)
        self._scratch[name] = buffer
        self.tensors[name] = buffer.tensor
        return buffer.tensor

    def writable(self, name: str, view: Tensor, index: Any = ...) -> None:
        """Let the kernel write `view[index]`, as it is now. `harvest` returns it under `name`."""
        self.regions[name] = Region(view, index, bits(view)[index].clone())

    def label(self, name: str, view: Tensor, axes: Sequence[str]) -> None:
        """Name the leading axes of a view, to say in those terms where a stray write landed."""
        self.labels.append((name, view, axes))

    def seal(self) -> None:
        """The arguments are complete: remember every byte."""
        self._spare = {}
        for buffer in self.buffers.values():
            buffer.remember()

    def handed(self, tensor: Tensor) -> Tensor:
        """What the kernel gets for a tensor that was laid out here, once all is sealed."""
        return tensor

    def changed(self, name: str) -> bool:
        return self.buffers[name].first_change() is not None

    def harvest(self) -> dict[str, Tensor]:
        """Take what was written to the CPU, undo it, and demand that nothing else changed."""
        written = {
            name: bits(view)[index].to("cpu", copy=True).view(view.dtype)
            for name, (view, index, _) in self.regions.items()
        }
        for view, index, before in self.regions.values():
            bits(view)[index] = before
        for name, buffer in _suspects(self.buffers).items():
            if (offset := buffer.first_change()) is not None:
                raise self._stray(name, buffer, offset)
        for name, buffer in self._scratch.items():
            if (offset := buffer.first_trespass()) is not None:
                self._kept.pop(name, None)
                raise self._stray(name, buffer, offset)
        return written

    def _stray(self, name: str, buffer: Buffer, offset: int) -> Violation:
        tensor = buffer.tensor
        end, index = span(tensor.shape, tensor.stride()), _locate(tensor, offset)
        if offset < 0:
            where = f"{-offset:,} elements before the start of {name}"
        elif offset >= end:
            where = f"past the end of {name}, at element {offset:,} of {end:,}"
        elif index is None:
            where = f"in a gap between the rows of {name}, at element {offset:,}"
        else:
            where = f"to {name}{list(index)}{self._in_other_words(tensor, offset)}"
        facts = f"The kernel wrote {where}, which it must leave alone."
        return Violation(
            "stray write", facts, buffer=name, offset=offset, index=index, tensor=tensor
        )

    def _in_other_words(self, tensor: Tensor, offset: int) -> str:
        address = tensor.data_ptr() + offset * tensor.itemsize
        for name, view, axes in self.labels:
            if (index := _locate(view, (address - view.data_ptr()) // view.itemsize)) is not None:
                place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False))
                return f" ({name}: {place})"
        return ""


def _suspects(buffers: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
    """The buffers that need a look. Workers take turns on a GPU, so this waits there only once."""
    flags = [each.may_have_changed() for each in buffers.values() if each.bytes.is_cuda]
    if flags and torch.stack(flags).any():
        return buffers
    return {name: each for name, each in buffers.items() if not each.bytes.is_cuda}


def _is_far(shape: Sequence[int], view: str) -> bool:
    return view in FAR and len(shape) > 1


def _fits(buffer: Buffer, shape: Sequence[int], dtype: torch.dtype) -> bool:
    return buffer.tensor.shape == tuple(shape) and buffer.tensor.dtype == dtype


def _locate(view: Tensor, offset: int) -> tuple[int, ...] | None:
    """The index of the element at `offset` from the view's start, if the view holds it."""
    index = [0] * view.dim()
    for axis in sorted(range(view.dim()), key=view.stride, reverse=True):
        if view.shape[axis] > 1:
            index[axis], offset = divmod(offset, view.stride(axis))
    inside = all(0 <= i < size for i, size in zip(index, view.shape, strict=True))
    return tuple(index) if inside and not offset else None
