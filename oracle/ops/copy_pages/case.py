"""The recipe of one list of page copies, and the tensors that it builds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.any_bits import any_bits
from oracle.core.case import require, require_range
from oracle.core.formats import bits
from oracle.core.paged.case import MAX_SEQUENCES, PagedCase
from oracle.core.paged.placement import place
from oracle.core.paged.pool import cache_shape, garbage
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.reference.layouts import Layout

POOLS = ("source", "target")


@dataclass(frozen=True, kw_only=True)
class CopyCase(PagedCase):
    """`pairs` distinct targets are copied from `sources` pages, or as many if that is more.

    Of two pools, only the one named by `larger` has the spare pages and the high ids.
    """

    query_lens: tuple[int, ...] = (0,)
    seq_lens: tuple[int, ...] = (0,)
    pairs: int
    sources: int | None = None
    larger: str | None = None  # None: source and target are one cache
    spare_pages: int = 0
    sorted_by: str | None = None
    of_values: bool = False  # where K and V are two tensors, this is V

    def validate(self) -> None:
        super().validate()
        require(self.lengths == [(0, 0)], "a page copy has no sequences")
        for name in ("pairs", "spare_pages"):
            require_range(name, getattr(self, name), 0, MAX_SEQUENCES)
        require_range("sources", 1 if self.sources is None else self.sources, 1, MAX_SEQUENCES)
        for pool in (self.larger, self.sorted_by):
            choose("pool", pool or "source", POOLS)
        require_range("the number of pages", 2 * self.pairs + self.spare_pages, 0, MAX_SEQUENCES)
        PagedCase.validate(self.holding(2 * self.pairs + self.spare_pages))

    @property
    def distinct_sources(self) -> int:
        return min(self.sources or self.pairs, self.pairs)

    def holding(self, pages: int) -> CopyCase:
        """A batch with one page for each sequence, which `place` can deal."""
        return self.but(query_lens=(0,) * pages or (0,), seq_lens=(1,) * pages or (0,))


@dataclass(frozen=True)
class Pages:
    """A cache that is zero but for the pages at the sorted `ids`, which hold `contents`."""

    shape: tuple[int, ...]
    count: int
    sparse: bool
    ids: Tensor
    contents: Tensor

    def at(self, pages: Tensor) -> Tensor:
        return self.contents[torch.searchsorted(self.ids, pages.contiguous())]


@dataclass(frozen=True)
class Copy:
    """Contents are integers with the bits of the cache's dtype."""

    case: CopyCase
    source: Pages
    target: Pages
    pairs: Tensor


def build(case: CopyCase, layout: Layout) -> Copy:
    count, distinct = case.pairs, case.distinct_sources
    if case.larger is None:
        source, dealt = _pool(case, layout, "target", distinct + count)
        target, sources, targets = source, dealt[:distinct], dealt[distinct:]
    else:
        source, sources = _pool(case, layout, "source", distinct)
        target, targets = _pool(case, layout, "target", count)
    pairs = torch.stack([sources[torch.arange(count) % max(distinct, 1)], targets], 1)
    if case.sorted_by:
        pairs = pairs[pairs[:, POOLS.index(case.sorted_by)].argsort(stable=True)]
    return Copy(case, source, target, pairs)


def by_page(case: CopyCase, layout: Layout, tensor: Tensor, count: int) -> Tensor:
    """A view of a cache of `count` pages that has the pages on its first axis."""
    one, two = _shape(case, layout, 1), _shape(case, layout, 2)
    axis = next(axis for axis in range(len(one)) if one[axis] != two[axis])
    return tensor.unflatten(axis, (count, one[axis])).movedim(axis, 0)


def _shape(case: CopyCase, layout: Layout, pages: int) -> tuple[int, ...]:
    return layout.shapes(*cache_shape(case, pages))[-1 if case.of_values else 0]


def _pool(case: CopyCase, layout: Layout, name: str, used: int) -> tuple[Pages, Tensor]:
    """A cache, and `used` of its pages. They and their neighbours hold random bits."""
    if case.larger not in (None, name):
        page_seed = case.page_seed and case.page_seed + 1
        case = case.but(spare_pages=0, min_page=0, min_offset=0, page_seed=page_seed)
    placement = place(case.holding(used + case.spare_pages))
    dealt, count = placement.table[case.spare_pages :, 0][:used], placement.num_pages
    ids = torch.cat([dealt - 1, dealt, dealt + 1, torch.tensor([0, count - 1])])
    ids = ids.clamp(0, count - 1).unique()
    page = by_page(case, layout, torch.empty(_shape(case, layout, 1), device="meta"), 1).shape[1:]
    stale = None if case.unused == "large" else garbage(case.unused, case.stored)
    contents = any_bits(Stream(case.seed, name), case.stored, len(ids), *page, rest=stale)
    return Pages(_shape(case, layout, count), count, case.sparse_pool, ids, bits(contents)), dealt
