"""The statements that allocate a script's tensors and fill them."""

from __future__ import annotations

import builtins
import keyword
import mmap
import re
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.buffer import Buffer, SparseBuffer, span
from oracle.core.formats import bits
from oracle.declare import dtype_name
from oracle.engine.worker.script.linker import kit_names
from oracle.engine.worker.script.literals import Ranges, Speller, commonest, wrapped

TAKEN = {
    *vars(builtins),
    *keyword.kwlist,
    "results",
    "expected",
    "bounds",
    "before",
    "got",
    "guards",
}


def variable(name: str) -> str:
    plain = re.sub(r"\W+", "_", name).rstrip("_")
    return f"{plain}_" if plain in TAKEN | kit_names() else plain


class Dialect(NamedTuple):
    """torch, or NumPy, from which a JAX kernel's arguments are made too."""

    is_torch: bool
    device: str  # the keyword argument, with its comma

    def dtype(self, dtype: torch.dtype) -> str:
        name = dtype_name(dtype)
        narrow = name.startswith(("bfloat", "float8"))
        return f"{'torch' if self.is_torch else 'ml_dtypes' if narrow else 'np'}.{name}"

    def speller(self, name: str, dtype: torch.dtype) -> Speller:
        return Speller(name, dtype, "torch.tensor" if self.is_torch else "np.array")

    def full(self, name: str, shape: tuple[int, ...], value: str, dtype: torch.dtype) -> str:
        made = f"zeros({shape}" if value == "0" else f"full({shape}, {value}"
        module = "torch" if self.is_torch else "np"
        return wrapped(f"{name} = {module}.{made}, dtype={self.dtype(dtype)}{self.device})")

    def dense(self, name: str, tensor: Tensor) -> list[str]:
        speller, usual = self.speller(name, tensor.dtype), commonest(tensor)
        lines = speller.statements(tensor, usual, None)
        if lines and tensor.numel() <= 24 and not tensor.is_floating_point():
            words = f"{tensor.tolist()}, dtype={self.dtype(tensor.dtype)}{self.device}"
            return [wrapped(f"{name} = {speller.array}({words})")]
        overwritten = lines and f"{name}[...]" in lines[0]
        ground = "0" if overwritten else speller.number(usual)
        return [self.full(name, tuple(tensor.shape), ground, tensor.dtype), *lines]

    def allocated(self, name: str, buffer: Buffer, guarded: bool) -> list[str]:
        """A view, or a tensor between guard zones, lies in the variable NAME_memory."""
        tensor, lazy = buffer.tensor, isinstance(buffer, SparseBuffer)
        first = start(buffer, guarded)
        if tensor.is_contiguous() and not first:
            return self.dense(name, tensor)
        count = first + span(tensor.shape, tensor.stride())
        count = len(buffer.bytes) // tensor.itemsize if guarded or lazy else count
        speller, memory = self.speller(name, tensor.dtype), f"{name}_memory"
        poison = int(bits(buffer.bytes[: tensor.itemsize].view(tensor.dtype)))
        layout = f"{tuple(tensor.shape)}, {tensor.stride()}, {first}"
        view = f"{memory}.as_strided({layout})" if self.is_torch else f"strided({memory}, {layout})"
        return [
            f"{memory} = lazy({count}, {self.dtype(tensor.dtype)})"
            if lazy
            else self.full(memory, (count,), speller.number(poison), tensor.dtype),
            wrapped(f"{name} = {view}"),
            *speller.statements(tensor, poison, _used(buffer)),
        ]

    def refilled(self, name: str, buffer: Buffer, old: Buffer) -> list[str]:
        """New contents at the old address. Of a huge pool, only what was in use is cleared."""
        speller, used = self.speller(name, buffer.tensor.dtype), _used(old) or []
        first = old.start // old.tensor.itemsize
        cleared = [f"{name}_memory[{first + a}:{first + b}] = 0" for a, b in used]
        return cleared + speller.statements(buffer.tensor, 0 if used else None, _used(buffer))


def start(buffer: Buffer, guarded: bool) -> int:
    """The element of its memory at which a script's tensor begins."""
    whole = guarded or isinstance(buffer, SparseBuffer)
    return (buffer.start if whole else buffer.start % 16) // buffer.tensor.itemsize


def _used(buffer: Buffer) -> Ranges | None:
    if not isinstance(buffer, SparseBuffer):
        return None
    size = buffer.tensor.itemsize
    starts = (buffer.written() * mmap.PAGESIZE - buffer.start) // size
    return [(each, each + mmap.PAGESIZE // size) for each in starts.tolist()]
