"""A KV cache in guarded memory, in the kernel's layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oracle.core.formats import bits, saturate
from oracle.core.memory import Memory
from oracle.core.op import Result
from oracle.core.paged.case import PagedCase
from oracle.core.paged.placement import Placement
from oracle.reference.layouts import CacheShape, Layout

LARGE = 1e4


def cache_names(layout: Layout) -> tuple[str, ...]:
    """The arguments under which a cache in this layout is offered."""
    return ("k_cache", "v_cache") if len(layout.shapes(1, 1, 1, 16, 2)) == 2 else ("kv_cache",)


def cache_shape(case: PagedCase, num_pages: int) -> CacheShape:
    sizes = case.page_size, case.kv_heads, case.head_size
    return CacheShape(num_pages, *sizes, case.stored.itemsize, case.value_size)


def cache_results(layout: Layout, case: PagedCase, num_pages: int) -> list[Result]:
    """The cache's tensors, as a kernel that does not work in place returns them."""
    shapes = layout.shapes(*cache_shape(case, num_pages))
    named = zip(cache_names(layout), shapes, strict=True)
    return [Result(name, shape, case.stored) for name, shape in named]


def garbage(fill: str, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """One stored element that no result may depend on: NaN, infinity or a large finite number."""
    if fill == "large" or not dtype.is_floating_point:
        return saturate(torch.tensor(LARGE / max(scale, 1)), dtype)
    has_infinity = dtype != torch.float8_e4m3fn
    return torch.tensor(math.inf if fill == "inf" and has_infinity else math.nan).to(dtype)


def cache_garbage(case: PagedCase, fill: str) -> tuple[Tensor, Tensor]:
    """For K and for V. A finite K is large beside the case's own keys, as a stale one would be."""
    k_scale = max(case.k_scale, 1 / case.key_size)
    return garbage(fill, case.stored, k_scale), garbage(fill, case.stored, case.v_scale)


def slot_index(view: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The pages and rows of these slots, in a view [pages, page_size, ...]."""
    slots = slots.to(view.device, non_blocking=view.is_cuda)
    return slots // view.shape[1], slots % view.shape[1]


class Pool:
    """`k` and `v` view the cache as [pages, page_size, kv_heads, lanes...]. It starts unused."""

    def __init__(
        self, memory: Memory, layout: Layout, case: PagedCase, placement: Placement
    ) -> None:
        self.memory = memory
        tensors = [
            memory.empty(name, shape, dtype, sparse=case.huge)
            for name, shape, dtype, *_ in cache_results(layout, case, placement.num_pages)
        ]
        self.k, self.v = layout.views(cache_shape(case, placement.num_pages), *tensors)
        if not case.huge and sum(map(torch.numel, tensors)) > self.k.numel() + self.v.numel():
            bits(tensors[0]).zero_()  # the layout's padding
        k_junk, v_junk = cache_garbage(case, case.unused)
        for name, view, junk in (("V", self.v, v_junk), ("K", self.k, k_junk)):
            memory.label(name, view, ("page", "row", "head"))
            for pages in placement.touched:
                bits(view)[pages] = int(bits(junk))

    def store(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Put rows [slots, kv_heads, lanes], or one element for all of them, in these slots."""
        index = slot_index(self.k, slots)
        for view, rows in ((self.v, v), (self.k, k)):
            shaped = rows.reshape(len(slots), *view.shape[2:]) if rows.dim() else rows
            bits(view)[index] = bits(shaped).to(view.device, non_blocking=view.is_cuda)

    def writable(self, names: Sequence[str], slots: Tensor) -> None:
        """Let the kernel write these slots. Their K and V come back under the two names."""
        for name, view in zip(names, (self.k, self.v), strict=True):
            self.memory.writable(name, view, slot_index(self.k, slots))

    def spare_tails(self, case: PagedCase, placement: Placement) -> None:
        """Let the kernel write what it likes after the last token of each sequence's last page."""
        ends = [case.pages(total) * case.page_size for total in case.seq_lens]
        self.writable(("k_tail", "v_tail"), placement.slots(case.seq_lens, ends))
