"""The trials of `oracle check`: a kernel's plan, run by a pool of workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from oracle.core.results import MATCHES, Trial
from oracle.engine.client import Worker
from oracle.engine.search import Attempt, Attempts, Search
from oracle.engine.shrink import HANG_TIMEOUT
from oracle.engine.worker_pool import Block, WorkerPool

_BLOCKS_AHEAD = 16
_DRAWS = 6  # for an index whose cases are refused
_TOP_UP = 40  # cases for each size or feature that has had none


class Check(Search):
    def attempts(self) -> Attempts:
        with WorkerPool(self.worker.spec) as pool:
            (outline,) = pool.in_order(iter([lambda worker: [worker.ask.outline()]]), 1)
            self.listener.planned(
                self.report, sum(map(len, self.share(outline.total, outline.block)))
            )
            yield from self.begin(outline)
            for blocks in self._rounds(outline.total, outline.block):
                for attempt in pool.in_order(
                    iter(blocks), max(_BLOCKS_AHEAD, self.settings.workers)
                ):
                    yield attempt
                    if not attempt.extra:
                        self.listener.advanced(self.report)
            self._measure_waivers(pool)

    def _rounds(self, total: int, block: int) -> Iterator[Iterable[Block[Attempt]]]:
        """Each round begins when the one before it has been recorded."""
        share = self.share(total, block)
        if not share:  # then one case shows the mode, in which the plan may have more blocks
            yield [self._block(range(1), extra=True)]
        elif self.worker.spec.on_cpu:
            # The first case goes alone: it is the quickest to show a gross fault or an interpreter.
            yield [self._block(share[0][:1])]
            share[0] = share[0][1:]
        yield map(self._block, share)
        if not self.report.unexpected:
            yield (self._block(range(_TOP_UP), goal, extra=True) for goal in self.unmet())
        yield map(self._block, self.overtime(total, block))

    def _block(
        self, indices: Iterable[int], goal: str | None = None, extra: bool = False
    ) -> Block[Attempt]:
        avoid, law = self.triage.avoid(), self.settings.law

        def attempts(worker: Worker) -> Iterator[Attempt]:
            for index in indices:
                if law and worker.ask.law(index, goal) != law:
                    continue
                # Once a hang is known, later ones are not waited out.
                short = (
                    min(2 * HANG_TIMEOUT, self.settings.timeout) if self.losses["hang"] else None
                )
                attempt = planned_attempt(worker, index, goal, avoid, short)
                yield attempt._replace(extra=extra)
                if goal in attempt.outcome.reached:
                    return

        return attempts

    def _measure_waivers(self, pool: WorkerPool) -> None:
        """What a kernel waives is still measured: it is a trait, and never a finding."""
        report, spec = self.report, self.worker.spec
        if report.cases and self.settings.leads and not (spec.compiled_only or report.unexpected):
            avoid = [name for each in report.findings for name in each.needs[:1]]
            blocks = (functools.partial(_tolerance, waiver, avoid) for waiver in report.waived)
            report.tolerates = dict(pool.in_order(blocks, _BLOCKS_AHEAD))


def planned_attempt(
    worker: Worker,
    index: int,
    goal: str | None = None,
    avoid: Sequence[str] = (),
    timeout: float | None = None,
) -> Attempt:
    """Run the case at an index of the plan, and others in its place while they are refused."""
    refusals: list[str] = []
    while True:
        trial, history = worker.ask.draw(index, len(refusals), goal, avoid), worker.history[:]
        outcome = worker.run(trial, timeout)
        if outcome.status != "refused" or len(refusals) == _DRAWS - 1:
            return Attempt(trial, outcome, history, index, refusals, goal=goal)
        refusals.append(outcome.message)


def _tolerance(waiver: str, avoid: list[str], worker: Worker) -> Iterator[tuple[str, bool]]:
    """Whether the kernel copes with the hazard. Nothing, if no case could tell."""
    coped = False
    for case, control in worker.ask.exposing(waiver, avoid):
        outcome = worker.run(Trial(MATCHES, case), lifted=waiver)
        coped |= outcome.status == "passed" and outcome.informative
        if outcome.status == "failed":
            worker.reset()  # it may have written anywhere
            if control is None or worker.run(Trial(MATCHES, control)).status == "passed":
                yield waiver, False
                return
    if coped:
        yield waiver, True
