"""Recorded values in a paged cache. They are dealt to new pages, in the kernel's own layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from random import Random
from typing import ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from oracle.core.formats import as_float32, bits, limits
from oracle.core.op import Config, Inputs
from oracle.core.paged.case import PagedCase
from oracle.core.paged.op import CACHES, PagedOp
from oracle.core.paged.placement import positions
from oracle.core.paged.pool import cache_names
from oracle.core.recorded.arrays import Call, gathered
from oracle.core.recorded.excerpt import HeadsExcerpt
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.sizes import fewer, sublists
from oracle.core.views import TOKEN_VIEWS
from oracle.reference.layouts import CacheShape

_TOKENS = ("q", "k", "v", "key", "value")
_FEW = 4  # sequences that are shortened one by one
_LOW_PAGES = 128  # ids that any integer type holds


class Stretch(NamedTuple):
    """One sequence: its lengths, and where its rows and its keys begin in the recording."""

    new: int
    total: int
    row: int
    key: int

    def ending(self, new: int) -> Stretch:
        """The sequence as it was after so many of its new tokens."""
        return self._replace(new=new, total=self.total - self.new + new)

    def last_new(self, new: int) -> Stretch:
        return self._replace(new=new, row=self.row + self.new - new)

    def resized(self, new: int, total: int) -> Stretch:
        """Other lengths from the same first key, with the queries of those positions if it can."""
        first = (total - new) - (self.total - self.new)
        return Stretch(new, total, self.row + first % self.new, self.key)

    def last_keys(self, total: int) -> Stretch:
        kept = self.last_new(min(self.new, total))
        return kept._replace(total=total, key=self.key + self.total - total)


@dataclass(frozen=True, kw_only=True)
class PagedExcerpt(HeadsExcerpt, PagedCase):
    def opened(self) -> Self:
        ends = (list(accumulate(each, initial=0))[:-1] for each in (self.query_lens, self.seq_lens))
        return self if self.starts else self.but(starts=tuple(zip(*ends, strict=True)))

    @property
    def stretches(self) -> list[Stretch]:
        pairs = zip(self.lengths, cycle(self.starts), strict=False)
        return [Stretch(*lengths, *start) for lengths, start in pairs]

    def with_stretches(self, batch: Sequence[Stretch]) -> Self:
        starts = tuple((each.row, each.key) for each in batch)
        return self.with_lengths((each.new, each.total) for each in batch).but(starts=starts)

    def entries(self) -> tuple[Tensor, Tensor]:
        """The recorded row of each new token, and the recorded key of each token."""
        batch = self.stretches
        rows = positions([x.row for x in batch], [x.row + x.new for x in batch])[1]
        return rows, positions([x.key for x in batch], [x.key + x.total for x in batch])[1]


P = TypeVar("P", bound=PagedExcerpt)


class Cache:
    """A caller's pool, of which only the pages that are asked for are ever read."""

    def __init__(
        self, op: PagedOp, call: Call, head_size: int, hints: Mapping[str, object]
    ) -> None:
        names, sizes = cache_names(op.layout), op.options.page_sizes
        hints = {"page_size": sizes[0] if len(sizes) == 1 else 1, **hints}
        hollows = [op.given(call.given, name) for name in names]
        self.k, self.v = op.adopt_cache(hollows, head_size, hints)
        self.shape = CacheShape(*self.k.shape[:3], head_size, self.k.itemsize, self.v.shape[3])  # type: ignore
        self._layout, self._call = op.layout, call
        self._arrays = [call.arrays[name] for name in names]

    def rows(self, slots: Tensor) -> Sequence[Tensor]:
        """K and V in these slots, each [slots, kv_heads, lanes]."""
        page_size = self.shape.page_size
        self._call.afford(len(slots) * len(self._arrays) * math.prod(self.shape[2:5]))
        pages, page = (slots // page_size).unique(return_inverse=True)
        one, two = (self._layout.shapes(count, *self.shape[1:]) for count in (1, 2))
        parts = []
        for array, short, long in zip(self._arrays, one, two, strict=True):
            axis = next(axis for axis, size in enumerate(short) if size != long[axis])
            entries = pages[:, None] * short[axis] + torch.arange(short[axis])
            parts.append(gathered(array, axis, entries.flatten()))
        views = self._layout.views(self.shape._replace(num_pages=len(pages)), *parts)
        return [bits(x)[page, slots % page_size].flatten(2).view(x.dtype) for x in views]


def pool_fields(pages: Tensor, page_elements: int) -> Fields:
    """The fields of a case whose pages are as shuffled as these, and lie as far out."""
    order = pages.unique_consecutive()
    fields: Fields = {"page_seed": None if (order.diff() == 1).all() else 1}
    top = int(order.max())
    if top * page_elements >= 2**31:
        return fields | {"min_offset": 2**32 if top * page_elements >= 2**32 else 2**31}
    return fields | ({"min_page": top} if top >= _LOW_PAGES else {})


class RecordedPaged(Recorded[P, Inputs], PagedOp[P, Inputs]):
    scaled: ClassVar[tuple[str, str]]  # the tensors that `k_scale` and `v_scale` are for
    unread: tuple[str, ...] = CACHES
    strided = (*_TOKENS, *CACHES, "block_table")

    def adapted(self, case: P) -> P:
        case = super().adapted(case)
        views = {
            name: view if name not in CACHES or view in self.cache_views else "fused"
            for name, view in case.views.items()
            if name not in CACHES or case.min_offset < 2**32
        }
        lazy = self.device in ("cpu", "cuda")
        return case.but(views=views) if lazy else case.but(views=views, min_page=0, min_offset=0)

    def forms(self, case: P) -> Iterator[P]:
        sizes = sorted(set(self.axes()["page_size"]), key=lambda size: abs(size - case.page_size))
        for typed in super().forms(case):
            for pooled in (typed, typed.but(min_page=0, min_offset=0)):
                yield from (pooled.but(page_size=size) for size in (case.page_size, *sizes))

    def arranged(self, rng: Random, case: P, config: Config) -> P:
        """Values that were recorded in 8 bits keep their dtypes and scales."""
        case = case.but(page_size=config["page_size"], min_page=0, min_offset=0)
        views = dict.fromkeys(_TOKENS, TOKEN_VIEWS)
        if case.quantised:
            return self.draw_pool(rng, case, views).but(k_scale=case.k_scale, v_scale=case.v_scale)
        case = case.but(dtype=config["dtype"], cache_dtype=config["cache_dtype"])
        pairs = zip(("k_scale", "v_scale"), self.scaled, strict=True)
        scales = {name: self.calibrated(rng, case, name, tensor) for name, tensor in pairs}
        return self.draw_pool(rng, case, views).but(**scales)

    def calibrated(self, rng: Random, case: P, name: str, tensor: str) -> float:
        """A scale as an engine would choose it: the largest value nearly fills the range."""
        if not case.quantised or name not in self.named_features():
            return 1.0
        peak = self.summary(case).peaks[tensor]
        peak = peak if 2.0**-40 < peak < 2.0**40 else 1.0
        return as_float32(peak / min(limits(case.stored)[1], 448) * rng.uniform(1, 2))

    def fewer(self, case: P) -> Iterator[tuple[str, P]]:
        batch, steps = case.stretches, getattr(case, "steps", [case.page_size])
        for kept in sublists(batch):
            yield "sequences", case.with_stretches(kept)
        yield from ((f"{EARLY} heads", other) for other in case.fewer_heads())
        for s in sorted(sorted(range(len(batch)), key=lambda s: -batch[s].total)[:_FEW]):
            for name, shorter in _shorter(batch[s], steps):
                yield (
                    f"{EARLY} {name} {s}",
                    case.with_stretches([*batch[:s], shorter, *batch[s + 1 :]]),
                )
        # The op's own moves, where they leave each query with its first keys.
        usual = super(Recorded, self).smaller(case)  # type: ignore[safe-super]
        yield from ((name, x) for name, x in usual if x.query_lens == case.query_lens)


def _shorter(stretch: Stretch, steps: Sequence[int]) -> Iterator[tuple[str, Stretch]]:
    counts = fewer(stretch.new, 1, steps)
    yield from (("later tokens of", stretch.ending(new)) for new in counts)
    yield from (("earlier tokens of", stretch.last_new(new)) for new in counts)
    lengths = fewer(stretch.total, 1, [*steps, stretch.new])
    yield from (("older keys of", stretch.last_keys(total)) for total in lengths)
