"""The arguments of a real call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import bits
from oracle.core.paged.op import CACHES, PagedOp
from oracle.core.paged.pool import cache_names
from oracle.reference.layouts import CacheShape
from oracle.traffic.arrays import as_tensor, gathered, hollow, is_array, view_of

# These can be huge, or are only written: they stay where they are.
_LEFT = (*CACHES, "cos_sin", "out", "lse", "exp_sums", "max_logits", "tmp_output")
_STRIDED = ("q", "k", "v", "key", "value", "x", "out_a", "out_b", "lse_a", "lse_b", "block_table")


class Call:
    """`arrays` has the arguments as they came. `given` has them on the CPU, or else hollow."""

    def __init__(self, arguments: Mapping[str, Any], max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.arrays = {name: value for name, value in arguments.items() if is_array(value)}
        left = {name: hollow(array) for name, array in self.arrays.items() if name in _LEFT}
        rest = {name: array for name, array in self.arrays.items() if name not in left}
        self.afford(sum(hollow(array).nbytes for array in rest.values()))
        self.given = {**arguments, **left, **{name: as_tensor(x).cpu() for name, x in rest.items()}}

    @property
    def views(self) -> dict[str, str]:
        found = {name: view_of(x) for name, x in self.arrays.items() if name in _STRIDED + CACHES}
        return {name: view for name, view in found.items() if view != "dense"}

    def afford(self, size: int) -> None:
        complaint = f"it alone is over the cap of {self.max_bytes:,.0f} bytes (max_bytes)"
        require(size <= self.max_bytes, complaint)


class Cache:
    """A caller's pool, of which only the pages that are asked for are ever read."""

    def __init__(self, op: PagedOp, call: Call, head_size: int, hints: Mapping[str, Any]) -> None:
        names, sizes = cache_names(op.layout), op.options.page_sizes
        hints = {"page_size": sizes[0] if len(sizes) == 1 else 1, **hints}
        hollows = [op.given(call.given, name) for name in names]
        self.k, _ = op.adopt_cache(hollows, head_size, hints)
        self.shape = CacheShape(*self.k.shape[:3], head_size, self.k.itemsize)  # type: ignore
        self._layout, self._call = op.layout, call
        self._arrays = [call.arrays[name] for name in names]

    def rows(self, slots: Tensor) -> Sequence[Tensor]:
        """K and V in these slots, each [slots, kv_heads, lanes]."""
        page_size = self.shape.page_size
        self._call.afford(len(slots) * len(self._arrays) * math.prod(self.shape[2:]))
        pages, page = (slots // page_size).unique(return_inverse=True)
        one, two = (self._layout.shapes(count, *self.shape[1:]) for count in (1, 2))
        parts = []
        for array, short, long in zip(self._arrays, one, two, strict=True):
            axis = next(axis for axis, size in enumerate(short) if size != long[axis])
            entries = pages[:, None] * short[axis] + torch.arange(short[axis])
            parts.append(gathered(array, axis, entries.flatten()))
        views = self._layout.views(self.shape._replace(num_pages=len(pages)), *parts)
        return [bits(x)[page, slots % page_size].flatten(2).view(x.dtype) for x in views]
