"""Recorded values in a paged cache. They are dealt to new pages, in the kernel's own layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle
from random import Random
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from oracle.core.formats import as_float32, limits
from oracle.core.op import Config
from oracle.core.paged.op import CACHES, PagedOp
from oracle.core.paged.placement import positions
from oracle.core.sizes import fewer, sublists
from oracle.core.views import TOKEN_VIEWS
from oracle.traffic.recorded.op import EARLY, Recorded, fewer_heads

_FEW = 4  # sequences that are shortened one by one
_LOW_PAGES = 128  # ids that any integer type holds


class Span(NamedTuple):
    """One sequence: its lengths, and where its rows and its keys begin in the recording."""

    new: int
    total: int
    row: int
    key: int

    def ending(self, new: int) -> Span:
        """The sequence as it was after so many of its new tokens."""
        return self._replace(new=new, total=self.total - self.new + new)

    def last_new(self, new: int) -> Span:
        return self._replace(new=new, row=self.row + self.new - new)

    def resized(self, new: int, total: int) -> Span:
        """Other lengths from the same first key, with the queries of those positions if it can."""
        first = (total - new) - (self.total - self.new)
        return Span(new, total, self.row + first % self.new, self.key)

    def last_keys(self, total: int) -> Span:
        kept = self.last_new(min(self.new, total))
        return kept._replace(total=total, key=self.key + self.total - total)


def spans(case: Any) -> list[Span]:
    pairs = zip(case.lengths, cycle(case.starts), strict=False)
    return [Span(*lengths, *start) for lengths, start in pairs]


def with_spans(case: Any, batch: Sequence[Span]) -> Any:
    starts = tuple((each.row, each.key) for each in batch)
    return case.with_lengths((each.new, each.total) for each in batch).but(starts=starts)


def entries(case: Any) -> tuple[Tensor, Tensor]:
    """The recorded row of each of the case's new tokens, and the recorded key of each token."""
    batch = spans(case)
    rows = positions([x.row for x in batch], [x.row + x.new for x in batch])[1]
    return rows, positions([x.key for x in batch], [x.key + x.total for x in batch])[1]


def pool_fields(pages: Tensor, page_elements: int) -> dict[str, Any]:
    """The fields of a case whose pages are as shuffled as these, and lie as far out."""
    order = pages.unique_consecutive()
    fields: dict[str, Any] = {"page_seed": None if (order.diff() == 1).all() else 1}
    top = int(order.max())
    if top * page_elements >= 2**31:
        return fields | {"min_offset": 2**32 if top * page_elements >= 2**32 else 2**31}
    return fields | ({"min_page": top} if top >= _LOW_PAGES else {})


class RecordedPaged(Recorded, PagedOp[Any, Any]):
    scaled: ClassVar[tuple[str, str]]  # the tensors that `k_scale` and `v_scale` are for

    def opened(self, case: Any) -> Any:
        ends = (list(accumulate(each, initial=0))[:-1] for each in (case.query_lens, case.seq_lens))
        return case if case.starts else case.but(starts=tuple(zip(*ends, strict=True)))

    def adapted(self, case: Any) -> Any:
        case = super().adapted(case)
        views = {
            name: view if name not in CACHES or view in self.cache_views else "fused"
            for name, view in case.views.items()
            if name not in CACHES or case.min_offset < 2**32
        }
        lazy = self.device in ("cpu", "cuda")
        return case.but(views=views) if lazy else case.but(views=views, min_page=0, min_offset=0)

    def forms(self, case: Any) -> Iterator[Any]:
        sizes = sorted(set(self.axes()["page_size"]), key=lambda size: abs(size - case.page_size))
        for typed in super().forms(case):
            for pooled in (typed, typed.but(min_page=0, min_offset=0)):
                yield from (pooled.but(page_size=size) for size in (case.page_size, *sizes))

    def arranged(self, rng: Random, case: Any, config: Config) -> Any:
        """Values that were recorded in 8 bits keep their dtypes and scales."""
        case = case.but(page_size=config["page_size"], min_page=0, min_offset=0)
        views = dict.fromkeys(("q", "k", "v", "key", "value"), TOKEN_VIEWS)
        if case.quantised:
            return self.draw_pool(rng, case, views).but(k_scale=case.k_scale, v_scale=case.v_scale)
        case = case.but(dtype=config["dtype"], cache_dtype=config["cache_dtype"])
        pairs = zip(("k_scale", "v_scale"), self.scaled, strict=True)
        scales = {name: self.calibrated(rng, case, name, tensor) for name, tensor in pairs}
        return self.draw_pool(rng, case, views).but(**scales)

    def calibrated(self, rng: Random, case: Any, name: str, tensor: str) -> float:
        """A scale as an engine would choose it: the largest value nearly fills the range."""
        if not case.quantised or name not in self.named_features():
            return 1.0
        peak = self.summary(case).peaks[tensor]
        peak = peak if 2.0**-40 < peak < 2.0**40 else 1.0
        return as_float32(peak / min(limits(case.stored)[1], 448) * rng.uniform(1, 2))

    def fewer(self, case: Any) -> Iterator[tuple[str, Any]]:
        batch, steps = spans(case), getattr(case, "steps", [case.page_size])
        for kept in sublists(batch):
            yield "sequences", with_spans(case, kept)
        yield from fewer_heads(case)
        for s in sorted(sorted(range(len(batch)), key=lambda s: -batch[s].total)[:_FEW]):
            for name, shorter in _shorter(batch[s], steps):
                yield (
                    f"{EARLY} {name} {s}",
                    with_spans(case, [*batch[:s], shorter, *batch[s + 1 :]]),
                )
        # The op's own moves, where they leave each query with its first keys.
        usual = super(Recorded, self).smaller(case)  # type: ignore[safe-super]
        yield from ((name, x) for name, x in usual if x.query_lens == case.query_lens)


def _shorter(span: Span, steps: Sequence[int]) -> Iterator[tuple[str, Span]]:
    counts = fewer(span.new, 1, steps)
    yield from (("later tokens of", span.ending(new)) for new in counts)
    yield from (("earlier tokens of", span.last_new(new)) for new in counts)
    lengths = fewer(span.total, 1, [*steps, span.new])
    yield from (("older keys of", span.last_keys(total)) for total in lengths)
