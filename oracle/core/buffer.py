"""One guarded allocation, which can tell whether any of its bytes changed."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

POISON = 0xFF  # NaN in every float format, and -1 in every integer one
VIEWS = {
    "dense": "contiguous",
    "fused": "a slice of a fused tensor",
    "spaced": "a view with a gap after each row of its first axis",
    "padded": "a slice along its last axis",
    "permuted": "a transposed view",
    "shifted": "a tensor that starts one element past an aligned address",
    "staggered": "a view with one element after each row of its first axis",
    "far": "a view whose rows are spread over up to 2^31 elements",
    "farther": "a view whose rows are spread over up to 2^32 elements",
    "far_blocks": "a view whose first axis is spread over up to 2^32 elements",
}
# The element that a far view's last rows lie past, and its longest stride. Offsets within a tile
# of 128 rows still fit in int32, as they do in an engine. Blocks, such as experts, are not tiled.
FAR = {"far": (2**31, 2**24), "farther": (2**32, 2**24), "far_blocks": (2**32, 2**28)}
_BLOCK = mmap.PAGESIZE
_MAP_NORESERVE = 0x4000
_ROOM = 2**30
_libc = ctypes.CDLL(None)


def view_strides(shape: Sequence[int], view: str) -> list[int]:
    """The strides of a tensor seen as `view`. Gaps keep rows aligned as engines do."""
    sizes = [max(size, 1) for size in shape]
    order = list(range(len(sizes)))  # from the outermost axis in memory
    if view == "padded" and sizes:
        sizes[-1] += 16
    if view == "permuted" and len(sizes) >= 3:
        order[-3], order[-2] = order[-2], order[-3]
    strides = [
        math.prod(sizes[a] for a in order[order.index(axis) + 1 :]) for axis in sorted(order)
    ]
    if len(sizes) >= 2:
        strides[0] += {"fused": strides[0], "spaced": 16, "staggered": 1}.get(view, 0)
    if view in FAR and len(sizes) >= 2:
        (limit, longest), before = FAR[view], max(sizes[0] - 1 - sizes[0] // 16, 1)
        strides[0] = max(strides[0], min(-(-limit // (128 * before)) * 128, longest))
    return strides


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Buffer:
    """Guard zone, tensor, guard zone, all poisoned."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        view: str = "dense",
        poison: int = POISON,
    ) -> None:
        self.poison = poison
        strides, itemsize = view_strides(shape, view), dtype.itemsize
        body, shift = span(shape, strides) * itemsize, itemsize * (view == "shifted")
        start, size = self._extent(shift + body, max(strides, default=1) * itemsize, itemsize)
        self.start = start + shift
        self.end = self.start + body
        self.bytes = self._allocate(size, device)
        self.tensor = self.bytes.view(dtype).as_strided(shape, strides, self.start // itemsize)

    def _extent(self, body: int, row: int, itemsize: int) -> tuple[int, int]:
        """Where the tensor starts, and the allocation's size. A guard zone holds a whole row."""
        guard = _whole_blocks(min(row, 2**21))
        return guard, guard + _whole_blocks(body) + guard

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        return torch.full((size,), self.poison, dtype=torch.uint8, device=device)

    def clear(self, poison: int = POISON) -> None:
        """As if it had just been allocated."""
        self.poison = poison
        self.bytes.fill_(poison)

    def remember(self) -> None:
        self._saved = self.bytes.clone()

    def first_change(self) -> int | None:
        """The first element that changed since `remember`, counted from the tensor's start."""
        if _same(self.bytes, self._saved):
            return None
        return self._element(_first_difference(self.bytes, self._saved))

    def may_have_changed(self) -> Tensor:
        """A flag on the device, which can be had without waiting for it."""
        return (self.bytes.view(torch.int64) != self._saved.view(torch.int64)).any()

    def first_trespass(self) -> int | None:
        """The first element of a guard zone that is no longer poison."""
        for start, end in ((0, self.start), (self.end, len(self.bytes))):
            zone = self.bytes[start:end].cpu()
            if not _same(zone, untouched := torch.full_like(zone, self.poison)):
                return self._element(start + _first_difference(zone, untouched))
        return None

    def _element(self, byte: int) -> int:
        return (byte - self.start) // self.tensor.itemsize


class BareBuffer(Buffer):
    """No guard zones: the tensor ends where its allocation does."""

    def _extent(self, body: int, row: int, itemsize: int) -> tuple[int, int]:
        return 0, body or 8

    def may_have_changed(self) -> Tensor:
        return (self.bytes != self._saved).any()


class SparseBuffer(Buffer):
    """A buffer of gigabytes that is zero but for a few pages, and costs only those on a CPU.

    2^31 spare elements come first, so that an offset which wraps in int32 lands in the buffer and
    gives a repeatable wrong answer instead of whatever the address space holds.
    """

    _sharing = mmap.MAP_PRIVATE

    @property
    def _blocks(self) -> Tensor:
        return self.bytes.view(torch.int64).view(-1, _BLOCK // 8)

    def _extent(self, body: int, row: int, itemsize: int) -> tuple[int, int]:
        start, size = super()._extent(body, row, itemsize)
        lead = 2**31 * itemsize if body >= 2**31 else 0
        return lead + start, lead + size

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return _leaving_room(size, device).zero_()
        try:
            memory = mmap.mmap(-1, size, self._sharing | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        except OSError as error:
            raise MemoryError(f"cannot map {size:,} bytes: {error}") from None
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def clear(self, poison: int = POISON) -> None:
        if self.bytes.is_cpu:
            self._blocks[self.written()] = 0
        else:
            self.bytes.zero_()

    def remember(self) -> None:
        self._used = self.written()
        self._saved = self._blocks.index_select(0, self._used)

    def first_change(self) -> int | None:
        written = self.written()
        for block in written[~torch.isin(written, self._used)][:1].tolist():
            now = self._blocks[block]
            return self._element(block * _BLOCK + _first_difference(now, torch.zeros_like(now)))
        now = self._blocks.index_select(0, self._used)
        if _same(now, self._saved):
            return None
        row, byte = divmod(_first_difference(now, self._saved), _BLOCK)
        return self._element(int(self._used[row]) * _BLOCK + byte)

    def may_have_changed(self) -> Tensor:
        changed = (self._blocks[self._used] != self._saved).any()
        return changed | (self._nonzero().sum() != len(self._used))

    def first_trespass(self) -> int | None:
        firsts = self.written() * _BLOCK
        outside = firsts[(firsts < self.start) | (firsts >= self.end)][:1].tolist()
        return self._element(outside[0]) if outside else None

    def written(self) -> Tensor:
        """The blocks that are not all zero."""
        if self.bytes.device.type != "cpu":
            return self._nonzero().nonzero()[:, 0]
        blocks, parts = self.bytes.view(-1, _BLOCK), self._resident().split(2**12)
        return torch.cat([part[blocks.index_select(0, part).amax(1) > 0] for part in parts])

    def _nonzero(self) -> Tensor:
        return torch.cat([part.any(1) for part in self._blocks.split(2**18)])

    def _resident(self) -> Tensor:
        """The blocks that were ever touched: asking takes milliseconds, and a scan seconds."""
        flags = np.empty(len(self._blocks), np.uint8)
        address, size = ctypes.c_void_p(self.bytes.data_ptr()), ctypes.c_size_t(len(self.bytes))
        if _libc.mincore(address, size, ctypes.c_void_p(flags.ctypes.data)):
            return torch.arange(len(flags))
        return torch.from_numpy(np.flatnonzero(np.bitwise_and(flags, 1, out=flags).view(bool)))


class SparseScratch(SparseBuffer):
    """It is mapped while the kernel runs, whose allowance of memory counts no shared mapping."""

    _sharing = mmap.MAP_SHARED


def _leaving_room(size: int, device: torch.device) -> Tensor:
    """Another process's kernel must not run out of memory because a pool took the last of it."""
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if device.type == "cuda" and size > _ROOM and torch.cuda.mem_get_info(device)[0] < _ROOM:
        del memory
        torch.cuda.empty_cache()
        raise MemoryError(f"{size:,} bytes would fill the GPU")
    return memory


def _whole_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _same(a: Tensor, b: Tensor) -> bool:
    """Of dense tensors of one size. On a CPU, `torch.equal` takes an element at a time."""
    if not a.is_cpu:
        return torch.equal(a, b)
    addresses = (ctypes.c_void_p(each.data_ptr()) for each in (a, b))
    return not _libc.memcmp(*addresses, ctypes.c_size_t(a.nbytes))


def _first_difference(a: Tensor, b: Tensor) -> int:
    """The index of the first byte that differs."""
    different = a.view(torch.uint8).flatten() != b.view(torch.uint8).flatten()
    return int(different.view(torch.uint8).argmax())
