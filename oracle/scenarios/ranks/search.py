"""Finds what can run on several ranks, and tries it on groups of each size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from oracle.core.results import KernelReport, Trial
from oracle.declare import UsageError
from oracle.engine.client import Worker
from oracle.engine.finder import FoundKernel, KernelFinder
from oracle.engine.listener import Listener
from oracle.engine.search import Attempts
from oracle.engine.settings import EFFORTS
from oracle.scenarios.client import ScenarioSearch, renamed
from oracle.scenarios.ranks.group import RankGroup
from oracle.scenarios.ranks.terms import LAW, MAX_RANKS, SIZES

OURS = f"{__package__}.own"
_CASES_PER_LENGTH = 50  # of an effort's, for each random length on each group


def checked_sizes(sizes: Sequence[int]) -> list[int]:
    for size in sizes:
        if type(size) is not int or not 2 <= size <= MAX_RANKS:
            raise UsageError(f"ranks must be from 2 to {MAX_RANKS}; got {size!r}")
    return sorted(set(sizes or SIZES))


def find(
    finder: KernelFinder, targets: Sequence[object]
) -> list[tuple[FoundKernel, Worker | None]]:
    """A target's collectives or, if it has none, its attention inside our own collective."""
    found = finder.candidates(targets or [OURS])
    broken = [x for x in found if x.report.op is None and x.report.verdict == "load_error"]
    chosen = [x for x in found if x.report.op is None and x not in broken]
    for each in chosen:  # a check of single kernels cannot run these, so they have no spec yet
        report, on_cpu = each.report, not finder.environment.accelerator
        each.spec = replace(finder.spec, target=each.target, name=report.name, on_cpu=on_cpu)
        report.op, report.mode = report.siblings[report.name], "hardware"
    covered = {each.target.label for each in chosen}
    chosen += [
        renamed(each, each.report.name, "cp_attention")
        for each in found
        if each.report.op == "paged_attention" and each.target.label not in covered
    ]
    if not chosen and not broken:
        raise UsageError(
            "these targets have nothing to run on ranks; decorate a function with"
            ' @oracle.kernel("cp_attention"), "cp_all_gather" or "paged_attention"'
        )
    return [(x, RankGroup(x.spec, x.report) if x.spec else None) for x in (*broken, *chosen)]


class RanksSearch(ScenarioSearch):
    """Small groups before large ones. Index 0 has the boundary lengths, and each other one more."""

    worker: RankGroup

    def __init__(
        self,
        sizes: Sequence[int],
        worker: Worker,
        report: KernelReport,
        listener: Listener,
        seconds: float = 0,
    ) -> None:
        super().__init__(worker, report, listener, seconds)
        self._sizes = sizes

    def attempts(self) -> Attempts:
        total = 1 + math.ceil(EFFORTS[self.settings.effort].cases // _CASES_PER_LENGTH * self.pace)
        yield from self.begin(self.worker.ask.outline_for(self._sizes))
        # A new size needs new processes, so each size takes all its indices of a lap at once.
        self.listener.planned(self.report, len(self._sizes) * len(self.share(total)))
        for lap in itertools.count():
            for ranks, (index,) in itertools.product(self._sizes, self.share(total, lap=lap)):
                if lap and not self.in_time():
                    return
                for case in self.worker.ask.cases(ranks, self.settings.seed, index, index % total):
                    yield self.attempt(Trial(LAW, self.unmasked(case)), index)
                self.listener.advanced(self.report)
            if not self.report.cases:
                return
