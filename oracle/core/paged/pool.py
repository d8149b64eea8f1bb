"""A KV cache in guarded memory, in the kernel's layout."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.formats import bits, saturate
from oracle.core.memory import Memory
from oracle.core.op import Result
from oracle.core.paged.case import PagedCase
from oracle.core.paged.formats.elements import viewed
from oracle.core.paged.formats.plain import CacheFormat, ScaleCache
from oracle.core.paged.placement import Placement
from oracle.core.stream import Stream
from oracle.reference.layouts import CacheShape, Layout

LARGE = 1e4
_PIECE = 2**22  # elements that are encoded at a time


def cache_names(layout: Layout) -> tuple[str, ...]:
    """The arguments under which a cache in this layout is offered."""
    return ("k_cache", "v_cache") if len(layout.shapes(1, 1, 1, 16, 2)) == 2 else ("kv_cache",)


def cache_shape(case: PagedCase, num_pages: int) -> CacheShape:
    """Its heads have as many lanes as they have elements in the cache's tensors."""
    k, v = case.formats
    sizes = case.page_size, case.kv_heads, k.width(case.head_size)
    return CacheShape(
        num_pages, *sizes, k.dtype.itemsize, case.value_size and v.width(case.v_lanes)
    )


def _scales_shape(case: PagedCase, num_pages: int, scales: ScaleCache) -> CacheShape:
    sizes = case.page_size, case.kv_heads, case.head_size // scales.block
    return CacheShape(num_pages, *sizes, scales.dtype.itemsize, case.v_lanes // scales.block)


def cache_results(layout: Layout, case: PagedCase, num_pages: int) -> list[Result]:
    """The tensors of the cache and then of its scales, in the order in which they are returned."""
    named = zip(cache_names(layout), layout.shapes(*cache_shape(case, num_pages)), strict=True)
    results = [Result(name, shape, case.stored) for name, shape in named]
    if scales := case.formats[0].scale_cache(layout):
        shapes = scales.layout.shapes(*_scales_shape(case, num_pages, scales))
        results += [Result(*each, scales.dtype) for each in zip(scales.names, shapes, strict=True)]
    return results


def garbage(fill: str, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """One stored element that no result may depend on: NaN, infinity or a large finite number."""
    if fill == "large" or not dtype.is_floating_point:
        return saturate(torch.tensor(LARGE / max(scale, 1)), dtype)
    has_infinity = dtype != torch.float8_e4m3fn
    return torch.tensor(math.inf if fill == "inf" and has_infinity else math.nan).to(dtype)


def cache_garbage(case: PagedCase, fill: str) -> tuple[Tensor, Tensor]:
    """For K and for V. A finite K is large beside the case's own keys, as a stale one would be."""
    k_scale, stored = max(case.k_scale, 1 / case.key_size), case.formats[0]
    fill, dtype = fill if stored.holds_nan else "large", stored.value_dtype
    return garbage(fill, dtype, k_scale), garbage(fill, dtype, case.v_scale)


def slot_index(view: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The pages and rows of these slots, in a view [pages, page_size, ...]."""
    slots = slots.to(view.device, non_blocking=view.is_cuda)
    return slots // view.shape[1], slots % view.shape[1]


def storable(case: PagedCase, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Values near these rows [tokens, kv_heads, lanes] that the case's cache holds exactly."""
    k, v = (
        stored.rounded(stored.resized(x, Stream(case.seed, name)) if case.mixed_sizes else x)
        for name, stored, x in zip("kv", case.formats, (k, v), strict=True)
    )
    return k, v


class Side(NamedTuple):
    """K or V of a cache. Each of its format's parts is [pages, page_size, kv_heads, ...]."""

    format: CacheFormat
    parts: Sequence[Tensor]
    lanes: int

    def store(self, slots: Tensor, values: Tensor) -> None:
        """Put rows [slots, kv_heads, lanes], or one value for all of them, in these slots."""
        if not values.dim():
            for view in self.parts[:1]:
                self.fill(slot_index(view, slots), values)
            return
        step = _PIECE // max(values.shape[1:].numel(), 1) + 1
        for some, rows in zip(slots.split(step), values.split(step), strict=True):
            for view, part in zip(self.parts, self.format.encode(rows), strict=True):
                _put(bits(view), some, _as_in(view, part))

    def fill(self, index: slice | tuple[Tensor, Tensor], value: Tensor) -> None:
        """What is not finite goes to every part that can hold it."""
        if self.format.plain:
            bits(self.parts[0])[index] = int(bits(value))
        elif not value.isfinite():
            for view in self.parts:  # all ones are NaN in every float format
                bits(view)[index] = int(bits(value)) if view.dtype == value.dtype else -1
        elif self.parts:
            row = self.format.constant(value, self.parts[0].shape[2], self.lanes)
            for view, part in zip(self.parts, row, strict=True):
                bits(view)[index] = _as_in(view, part)

    def raw(self, slots: Tensor) -> list[Tensor]:
        """Each part in these slots, on the CPU."""
        return [bits(x)[slot_index(x, slots)].flatten(2).cpu().view(x.dtype) for x in self.parts]

    def read(self, slots: Tensor) -> Tensor:
        """The values in these slots: [slots, kv_heads, lanes]."""
        return self.format.decode(self.raw(slots))


def _put(view: Tensor, slots: Tensor, rows: Tensor) -> None:
    if view.is_cpu:  # NumPy copies a row at a time, and torch an element
        view.numpy()[divmod(slots.cpu().numpy(), view.shape[1])] = rows.numpy()
    else:
        view[slot_index(view, slots)] = rows


def _as_in(view: Tensor, rows: Tensor) -> Tensor:
    shaped = bits(viewed(rows, view.dtype)).reshape(len(rows), *view.shape[2:])
    return shaped.to(view.device, non_blocking=view.is_cuda)


def sides(
    layout: Layout, case: PagedCase, num_pages: int, tensors: Mapping[str, Tensor]
) -> Sequence[Side]:
    """K and V among these tensors."""
    caches = layout.views(cache_shape(case, num_pages), *map(tensors.get, cache_names(layout)))
    views: Sequence[Tensor | None] = None, None
    if scales := case.formats[0].scale_cache(layout):
        shape = _scales_shape(case, num_pages, scales)
        views = scales.layout.views(shape, *map(tensors.get, scales.names))
    each = zip(case.formats, caches, views, (case.head_size, case.v_lanes), strict=True)
    return [Side(stored, stored.views(cache, own), lanes) for stored, cache, own, lanes in each]


class Pool:
    """`k` and `v` view the codes as [pages, page_size, kv_heads, lanes...]. It starts unused."""

    def __init__(
        self, memory: Memory, layout: Layout, case: PagedCase, placement: Placement
    ) -> None:
        self.memory, pages = memory, placement.num_pages
        tensors = {
            name: memory.empty(name, shape, dtype, sparse=case.sparse_pool)
            for name, shape, dtype, *_ in cache_results(layout, case, pages)
        }
        caches = [tensors[name] for name in cache_names(layout)]
        self.k, self.v = layout.views(cache_shape(case, pages), *caches)
        self.sides = sides(layout, case, pages, tensors)
        if not case.sparse_pool and sum(map(torch.numel, caches)) > self.k.numel() + self.v.numel():
            bits(caches[0]).zero_()  # the layout's padding
        junk = cache_garbage(case, case.unused)
        for name, side, value in reversed(list(zip("KV", self.sides, junk, strict=True))):
            for part, view in zip(side.format.parts, side.parts, strict=True):
                memory.label(name + part.replace("_", " "), view, ("page", "row", "head"))
            for touched in placement.touched:
                side.fill(touched, value)

    def store(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """K comes last, since V may be its first lanes."""
        for side, values in zip(self.sides[::-1], (v, k), strict=True):
            side.store(slots, values)

    def writable(self, names: Sequence[str], slots: Tensor) -> None:
        """Let the kernel write these slots. The names of K's and V's parts begin with these two."""
        for name, side in zip(names, self.sides, strict=True):
            for part, view in zip(side.format.parts, side.parts, strict=True):
                self.memory.writable(name + part, view, slot_index(view, slots))

    def spare_tails(self, case: PagedCase, placement: Placement) -> None:
        """Let the kernel write what it likes after the last token of each sequence's last page."""
        ends = [case.pages(total) * case.page_size for total in case.seq_lens]
        self.writable(("k_tail", "v_tail"), placement.slots(case.seq_lens, ends))
