"""The trials of `oracle check`: a kernel's plan, run by a pool of workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence

from oracle.core.results import MATCHES, Trial
from oracle.engine.client import Worker
from oracle.engine.foresight import Rehearsals
from oracle.engine.messages import Outline
from oracle.engine.search import Attempt, Attempts, Search, extra_attempt
from oracle.engine.shrink import HANG_TIMEOUT
from oracle.engine.steering import Steering
from oracle.engine.worker_pool import Block, WorkerPool

_BLOCKS_AHEAD = 16
_DRAWS = 6  # for an index whose cases are refused
_TOP_UP = 40  # cases for each size or feature that has had none


class Check(Search):
    def attempts(self) -> Attempts:
        with WorkerPool(self.worker.spec) as pool:
            self._rehearsals = Rehearsals(pool, self.triage.excuses)
            # On an accelerator every worker is asked, so that all get ready at once.
            asked = 1 if self.worker.spec.on_cpu else pool.size
            outline = next(pool.in_order(iter([_outline] * asked), asked))
            share = self.share(outline.total, outline.block)
            self.listener.planned(self.report, sum(map(len, share)))
            yield from self.begin(outline)
            self.report.constants, steering = list(outline.constants), Steering(self.report)
            for attempt in self._rounds(pool, share):
                steering.note(attempt)
                yield attempt
                if not attempt.extra:
                    self.listener.advanced(self.report)
            if not self.report.unexpected:
                yield from steering.attempts(pool, self.triage.avoid())
            yield from self._measure_waivers(pool)

    def shortfall(self) -> str | None:
        return super().shortfall() or self.configurations.conclude()

    def _rounds(self, pool: WorkerPool, share: list[range]) -> Attempts:
        """Each round begins when the one before it has been recorded."""
        run = functools.partial(pool.in_order, ahead=max(_BLOCKS_AHEAD, self.settings.workers))
        if not share:  # then one case shows the mode, in which the plan may have more blocks
            yield from run(iter([self._block(range(1), extra=True)]))
        elif self.worker.spec.on_cpu:
            # The first case goes alone: it is the quickest to show a gross fault or an interpreter.
            yield from run(iter([self._block(share[0][:1])]))
            share = _after(share[0][0], share)
        while share:
            share = yield from self._until_a_hazard(pool, share)
        if not self.report.unexpected:
            yield from run(self._block(range(_TOP_UP), goal, extra=True) for goal in self.unmet())
            yield from run(functools.partial(_again, each) for each in self.configurations.owed())
        yield from run(map(self._block, self.overtime(self.outline.total, self.outline.block)))

    def _until_a_hazard(
        self, pool: WorkerPool, share: list[range]
    ) -> Generator[Attempt, None, list[range]]:
        """Workers run far ahead, so that one long compilation or shrinking holds up no other.

        What they did is dropped when a finding names a new condition to leave out, and the indices
        that are left are returned. So no case depends on how far ahead they were.
        """
        avoid, ahead = self.triage.avoid(), _BLOCKS_AHEAD * self.settings.workers
        with contextlib.closing(pool.in_order(map(self._block, share), ahead)) as attempts:
            for attempt in attempts:
                yield attempt
                if self.triage.avoid() != avoid:
                    return _after(attempt.at, share)
                self._rehearsals.start(self.report.findings)
        return []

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
                if not worker.spec.on_cpu:
                    self._rehearsals.note(attempt.trial, attempt.outcome)
                yield attempt._replace(extra=extra)
                if goal in attempt.outcome.reached:
                    return

        return attempts

    def _measure_waivers(self, pool: WorkerPool) -> Attempts:
        """What a kernel waives is still measured: it is a trait, and never a finding.

        Alignment is measured for every kernel, and is a finding only for one that promises it.
        """
        report, spec = self.report, self.worker.spec
        if not (report.cases and self.settings.leads) or spec.compiled_only or report.unexpected:
            return
        avoid = [name for each in report.findings for name in each.needs[:1]]
        waivers = dict.fromkeys([*report.waived, "aligned_rows"])
        blocks = (functools.partial(_tolerance, waiver, avoid) for waiver in waivers)
        tolerates = dict(pool.in_order(blocks, _BLOCKS_AHEAD))
        report.tolerates = {x: y for x, y in tolerates.items() if x in report.waived}
        if "aligned_rows" in tolerates:
            report.traits["alignment_safe"] = tolerates["aligned_rows"]
            if not tolerates["aligned_rows"]:
                yield from pool.in_order(iter([functools.partial(_broken_promise, avoid)]), 1)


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


def _outline(worker: Worker) -> list[Outline]:
    return [worker.ask.outline()]


def _after(index: int, share: list[range]) -> list[range]:
    return [rest for each in share if (rest := range(max(each.start, index + 1), each.stop))]


def _again(trial: Trial, worker: Worker) -> Iterator[Attempt]:
    yield extra_attempt(worker, trial)


def _broken_promise(avoid: list[str], worker: Worker) -> Iterator[Attempt]:
    """The first unaligned case that fails. Without `alignment_safe`, all of them are refused."""
    for case, _ in worker.ask.exposing("aligned_rows", avoid):
        if (attempt := extra_attempt(worker, Trial(MATCHES, case))).outcome.status == "failed":
            yield attempt
            return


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
