"""The `copy_pages` op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.compare import Score
from oracle.core.expectations import Exact, Expectations
from oracle.core.explain import Diagnosis, investigate, stray_write, unwritten
from oracle.core.explain.diagnosis import Spent
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Outputs, Result
from oracle.core.paged.op import POOL_GOALS, PagedOp
from oracle.core.sizes import HEAD_SIZES, Size, chance, counted, draw_count, edgy, fewer, goals_past
from oracle.core.violation import Violation
from oracle.ops.copy_pages.case import POOLS, Copy, CopyCase, Pages, build, by_page
from oracle.ops.copy_pages.explain import backwards, wrapped
from oracle.spec.definition import op

COPIED = "copied"  # the target pages, in the order of their pairs
_KV_HEADS = (1, 1, 1, 2, 2, 3, 4, 5, 8, 8, 16)
_HEAD_SIZES = (*HEAD_SIZES, 72, 100, 132, 576)  # also rows that carry their scales, and MLA's


@op
class CopyPages(PagedOp[CopyCase, Copy]):
    judge_name = "exact"
    name = "copy_pages"
    lacks = dict.fromkeys(("verify", "capture"), "it moves bytes, whatever their values")
    case_type = CopyCase
    heads_seen = 1
    arguments = (*POOLS, "pairs", "page_size")

    @property
    def goals(self) -> Sequence[str]:
        return [*goals_past("pairs"), *POOL_GOALS]

    def reached(self, case: CopyCase) -> set[str]:
        return super().reached(case) | set(goals_past("pairs", case.pairs))

    def validate(self) -> None:
        super().validate()
        missing = [name for name in self.arguments[:3] if not self.kernel.names(name)]
        require(not missing, f"{self.name} must take {' and '.join(missing)}")

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return {
            **super().axes(),
            "head_size": self.options.head_sizes or _HEAD_SIZES,
            "heads": self.options.heads or [(n, n) for n in _KV_HEADS],
        }

    def cost(self, config: Config) -> float:
        return config["page_size"] * config["heads"][1] * config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> CopyCase:
        page = int(self.cost(config))
        pairs = draw_count(rng, size, (3 if size.extreme else 6) * page)
        case = CopyCase(
            **self.geometry(config),
            pairs=pairs,
            sources=rng.choice((1, edgy(rng, pairs))) if chance(rng, 0.3) else None,
            larger=rng.choice((None, None, *POOLS)),
            spare_pages=rng.choice((0, 2, edgy(rng, min(size.work // (8 * page), 300)))),
            sorted_by=rng.choice((None, None, *POOLS)),
            of_values=chance(rng, 0.5),
        )
        views = dict.fromkeys(POOLS if case.larger else ["target"], self.cache_views)
        case = self.draw_pool(rng, case, views)
        return case.but(spare_columns=0, views={} if case.min_offset > 2**31 else case.views)

    def conditions(self, case: CopyCase) -> Iterator[Condition[CopyCase]]:
        if not case.pairs:
            yield Condition("no_pairs", "no pairs", case.but(pairs=1), "no_empty_sequences")
        yield from super().conditions(case)
        if case.distinct_sources < case.pairs:
            phrase = "a page that is copied to several"
            yield Condition("shared_source", phrase, case.but(sources=None))
        if case.larger:
            views = {name: view for name, view in case.views.items() if name != "source"}
            yield Condition("two_pools", "two pools", case.but(larger=None, views=views))

    def smaller(self, case: CopyCase) -> Iterator[tuple[str, CopyCase]]:
        yield from (("pairs", case.but(pairs=pairs)) for pairs in fewer(case.pairs))
        if (case.sources or 0) > 1:
            yield "sources", case.but(sources=1)
        yield from (("spare", case.but(spare_pages=n)) for n in fewer(case.spare_pages, 0))
        if case.sorted_by:
            yield "order", case.but(sorted_by=None)
        yield from self.smaller_pool(case)

    def nearby(self, case: CopyCase) -> Iterator[tuple[str, CopyCase]]:
        for pairs in (case.pairs - 1, case.pairs + 1):
            if pairs > 0:
                yield counted(pairs, "pair"), case.but(pairs=pairs)
        if not case.larger:
            yield "two pools", case.but(larger="target")

    def describe(self, case: CopyCase) -> str:
        where = "between two pools" if case.larger else "within one cache"
        pool = self.describe_pool(case, counted(case.kv_heads, "head"))
        return f"{counted(case.pairs, 'pair')} {where}, {pool}"

    def build(self, case: CopyCase) -> Copy:
        return build(case, self.layout)

    def pack(self, inputs: Copy, memory: Memory) -> Mapping[str, Any]:
        case = inputs.case
        target = self._put(case, "target", inputs.target, memory)
        memory.writable(COPIED, target, inputs.pairs[:, 1].to(target.device))
        if case.larger:
            self._put(case, "source", inputs.source, memory)
        else:
            memory.tensors["source"] = memory.tensors["target"]
        return {"pairs": inputs.pairs, "page_size": case.page_size}

    def _put(self, case: CopyCase, name: str, pages: Pages, memory: Memory) -> Tensor:
        tensor = memory.empty(name, pages.shape, case.stored, sparse=pages.sparse)
        view = by_page(case, self.layout, tensor, pages.count)
        if not pages.sparse and len(pages.ids) < pages.count:
            bits(tensor).zero_()
        bits(view)[pages.ids.to(view.device)] = pages.contents.to(view.device)
        memory.label(name, view, ("page",))
        return view

    def results(self, inputs: Copy) -> Sequence[Result]:
        return [Result("target", inputs.target.shape, inputs.case.stored)]

    def expectations(self, inputs: Copy) -> Expectations:
        pages = inputs.source.at(inputs.pairs[:, 0])
        return {COPIED: Exact(pages.flatten(1).view(inputs.case.stored))}

    def judge(self, inputs: Copy, outputs: Outputs) -> Score:
        """A failure also names its pair."""
        try:
            return super().judge(inputs, outputs)
        except Violation as violation:
            pair = violation.evidence["index"][0]
            source, target = inputs.pairs[pair].tolist()
            facts = f"Pair {pair:,} copies page {source:,} to page {target:,}: {violation.facts}"
            raise Violation(violation.kind, facts, **violation.evidence) from None

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        found = investigate(self, violation, caller, backwards, stray_write, unwritten)
        with contextlib.suppress(Spent):
            return found or wrapped(Diagnosis(self, violation, caller))
        return None
