"""Recorded values in a paged cache. They are dealt to new pages, in the kernel's own layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from random import Random
from typing import ClassVar, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from oracle.core.formats import as_float32, limits
from oracle.core.op import Config, Inputs
from oracle.core.paged.case import HEAD_SCALES, PagedCase
from oracle.core.paged.op import CACHES
from oracle.core.paged.placement import positions
from oracle.core.paged.pool import cache_names, cache_results, sides
from oracle.core.paged.scales import SCALE_CACHES, ScaledOp
from oracle.core.recorded.arrays import Call, gathered
from oracle.core.recorded.excerpt import HeadsExcerpt
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.sizes import fewer, sublists
from oracle.core.views import TOKEN_VIEWS

POOLS = (*CACHES, *SCALE_CACHES)
_SCALES = ("k_scale", "v_scale", *HEAD_SCALES, "token_scales", "signs")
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

    def with_heads(self, q_heads: Sequence[int], kv_heads: Sequence[int]) -> Self:
        scales = {name: getattr(self, name) for name in HEAD_SCALES}
        kept = {name: x and tuple(x[head] for head in kv_heads) for name, x in scales.items()}
        return super().with_heads(q_heads, kv_heads).but(**kept)

    def entries(self) -> tuple[Tensor, Tensor]:
        """The recorded row of each new token, and the recorded key of each token."""
        batch = self.stretches
        rows = positions([x.row for x in batch], [x.row + x.new for x in batch])[1]
        return rows, positions([x.key for x in batch], [x.key + x.total for x in batch])[1]


P = TypeVar("P", bound=PagedExcerpt)


class Cache:
    """A caller's pool, of which only the pages that are asked for are ever read."""

    def __init__(
        self, op: ScaledOp, call: Call, head_size: int, hints: Mapping[str, object]
    ) -> None:
        sizes = op.options.page_sizes
        hints = {**call.given, "page_size": sizes[0] if len(sizes) == 1 else 1, **hints}
        hollows = [op.given(call.given, name) for name in cache_names(op.layout)]
        self.k, self.v = op.adopt_cache(hollows, head_size, hints)
        self.page_size = self.k.shape[1]
        self._op, self._call = op, call

    def rows(self, case: PagedCase, slots: Tensor) -> Sequence[Tensor]:
        """K and V in these slots, each [slots, kv_heads, lanes]: the codes, or else real values."""
        case, layout = case.but(page_size=self.page_size), self._op.layout
        self._op.adopt_sides(case, len(self.k), self._call.given)  # which checks the scales
        itemsize = case.formats[0].value_dtype.itemsize
        self._call.afford(len(slots) * case.kv_heads * (case.head_size + case.v_lanes) * itemsize)
        pages, page = (slots // self.page_size).unique(return_inverse=True)
        tensors = {}
        for one, two in zip(*(cache_results(layout, case, n) for n in (1, 2)), strict=True):
            axis = next(axis for axis, size in enumerate(one.shape) if size != two.shape[axis])
            entries = pages[:, None] * one.shape[axis] + torch.arange(one.shape[axis])
            tensors[one.name] = gathered(self._call.arrays[one.name], axis, entries.flatten())
        found: list[Tensor] = []
        near = page * self.page_size + slots % self.page_size
        for side in sides(layout, case, len(pages), tensors):
            if not side.parts:  # V is the first lanes of K
                return [found[0], found[0]]
            values = side.read(near)
            found.append(values if side.format.plain else (values * side.format.scale).float())
        return found


def pool_fields(pages: Tensor, page_elements: int) -> Fields:
    """The fields of a case whose pages are as shuffled as these, and lie as far out."""
    order = pages.unique_consecutive()
    fields: Fields = {"page_seed": None if (order.diff() == 1).all() else 1}
    top = int(order.max())
    if top * page_elements >= 2**31:
        return fields | {"min_offset": 2**32 if top * page_elements >= 2**32 else 2**31}
    return fields | ({"min_page": top} if top >= _LOW_PAGES else {})


class RecordedPaged(Recorded[P, Inputs], ScaledOp[P, Inputs]):
    scaled: ClassVar[tuple[str, str]]  # the tensors that `k_scale` and `v_scale` are for
    unread: tuple[str, ...] = POOLS
    strided = (*_TOKENS, *POOLS, "block_table")

    def adapted(self, case: P) -> P:
        case = super().adapted(case)
        views = {
            name: view if name not in CACHES or view in self.cache_views else "fused"
            for name, view in case.views.items()
            if name not in POOLS or case.min_offset < 2**32
        }
        case = case.but(powers_of_two=case.token_scales and self.reads_its_write)
        lazy = self.device in ("cpu", "cuda")
        return case.but(views=views) if lazy else case.but(views=views, min_page=0, min_offset=0)

    def forms(self, case: P) -> Iterator[P]:
        listed = cast(Sequence[int], self.axes()["page_size"])
        sizes = sorted(set(listed), key=lambda size: abs(size - case.page_size))
        for typed in super().forms(case):
            for pooled in (typed, typed.but(min_page=0, min_offset=0)):
                yield from (pooled.but(page_size=size) for size in (case.page_size, *sizes))

    def arranged(self, rng: Random, case: P, config: Config) -> P:
        """Values that were recorded in a quantised cache keep their dtypes and scales."""
        case = case.but(page_size=config["page_size"], min_page=0, min_offset=0)
        views = dict.fromkeys(_TOKENS, TOKEN_VIEWS)
        if case.quantised:
            drawn = self.draw_pool(rng, case, views)
            return drawn.but(**{name: getattr(case, name) for name in _SCALES})
        case = case.but(dtype=config["dtype"], cache_dtype=config["cache_dtype"])
        pairs = zip(("k_scale", "v_scale"), self.scaled, strict=True)
        scales = {name: self.calibrated(rng, case, name, tensor) for name, tensor in pairs}
        case = self.draw_pool(rng, case, views).but(**scales)
        return self.with_head_scales(rng, case, [self._peak(case, x) / 3 for x in self.scaled])

    def calibrated(self, rng: Random, case: P, name: str, tensor: str) -> float:
        """A scale as an engine would choose it: the largest value nearly fills the range."""
        applies = case.quantised if name == "q_scale" else self.takes_scale(case.cache_dtype)
        if not applies or name not in self.named_features():
            return 1.0
        top = min(limits(case.stored)[1], 448)
        return as_float32(self._peak(case, tensor) / top * rng.uniform(1, 2))

    def _peak(self, case: P, tensor: str) -> float:
        peak = self.summary(case).peaks.get(tensor, 1.0)
        return peak if 2.0**-40 < peak < 2.0**40 else 1.0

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
