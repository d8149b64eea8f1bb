"""The search for a wrong answer from one kernel."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from oracle.core.results import MATCHES, NO_SHARE, KernelReport, Mode, Outcome, Recipe, Trial
from oracle.declare import UsageError
from oracle.engine.listener import Listener
from oracle.engine.modes import mode_behind
from oracle.engine.shrink import HANG_PATIENCE, Failure
from oracle.engine.subject import Worker, WorkerSpec, open_worker
from oracle.engine.tolerance import tolerance
from oracle.engine.triage import MAX_FINDINGS, TooSlow, Triage
from oracle.engine.verdict import (
    COMPILED_ONLY,
    NO_HARDWARE,
    grant_pass,
    tally,
    told_anything,
    why_too_few,
    why_unjudged,
)
from oracle.engine.worker_pool import Block, WorkerPool

_BLOCKS_AHEAD = 16
_ATTEMPTS = 6  # to replace a case that is refused
_GIVE_UP_REFUSED = 200  # indices, all refused
_TOP_UP = 40  # cases for each size or feature that has had none
_MAX_LOSSES = {"crash": 60, "hang": 12}
_MAX_REASONS = 20
_FAIR_SAMPLE = 32  # cases


class Step(NamedTuple):
    """One index of the plan: the refusals that it met, and its last trial.

    A step that is `extra` to the plan counts only if the run ends with it, so that shards add up.
    """

    refusals: list[str]
    trial: Trial
    outcome: Outcome
    history: list[Recipe]
    at: int = 0  # the index
    extra: bool = False
    goal: str | None = None


class Search:
    """Runs the plan, and keeps the kernel's report up to date at every step."""

    def __init__(
        self, subject: WorkerSpec, report: KernelReport, listener: Listener, seconds: float = 0
    ) -> None:
        """After the plan, the search goes on until `seconds` have passed."""
        self.subject = subject
        self.report = report
        self.listener = listener
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._reached: set[str] = set()
        self._first_refused = 0
        self._mode_shown = False
        self._losses = dict.fromkeys(_MAX_LOSSES, 0)

    def run(self) -> None:
        report = self.report
        report.verdict, report.reason = "incomplete", "the search was cut short"
        try:
            while not self._run_plan():
                if self.subject.settings.require_hardware:
                    report.verdict, report.reason = "not_run", NO_HARDWARE
                    return
                self.subject = self.subject.in_mode(str(report.mode))
        except TooSlow:
            report.reason = "it is too slow to finish a large case in time; raise --timeout"
        finally:
            if report.unexpected:
                report.verdict = "fail"
                if report.reason == COMPILED_ONLY:
                    report.reason = None
            report.seconds = round(time.monotonic() - self._started, 2)

    def _run_plan(self) -> bool:
        """False if the kernel turns out not to run on hardware, which calls for another plan."""
        report, settings = self.report, self.subject.settings
        # The scout looks into failures, and so a kernel that passes never starts it.
        with open_worker(self.subject) as triage_worker, WorkerPool(self.subject) as pool:
            (outline,) = pool.in_order(iter([lambda worker: [worker.ask("outline")]]), 1)
            report.waived, report.untested = outline["waived"], outline["untested"]
            report.not_applicable = outline["not_applicable"]
            self._triage = Triage(triage_worker, report)
            self._goals = outline["goals"]
            self._required = outline["required"] if settings.law in (None, outline["first"]) else []
            self._first_law = outline["first"]
            ahead = max(_BLOCKS_AHEAD, settings.workers)
            rounds = (pool.in_order(iter(blocks), ahead) for blocks in self._rounds(outline))
            for step in itertools.chain(self._known_cases(), itertools.chain.from_iterable(rounds)):
                if mode := step.outcome.other_mode or self._hidden_mode(
                    triage_worker, step.outcome
                ):
                    report.mode = mode
                    return False
                self._record(step)
                if reason := self._reason_to_stop():
                    report.verdict = "incomplete" if told_anything(report) else "not_run"
                    report.reason = reason
                    return True
            if report.cases and settings.law in (None, MATCHES) and settings.part[0] == 1:
                self._measure_waivers(pool)
        report.no_longer_failing = self._triage.excuses.gone()
        self._conclude()
        return True

    def _known_cases(self) -> Iterator[Step]:
        """The saved cases of the known failures. Each belongs to the part that has its law."""
        for trial, outcome in self._triage.excuses.try_saved():
            if outcome.other_mode or self.subject.settings.law in (None, trial.law):
                yield Step([], trial, outcome, [], extra=True)

    def _hidden_mode(self, triage_worker: Worker, outcome: Outcome) -> Mode | None:
        """Asked once, of a kernel that raises before any call has shown how it runs."""
        if outcome.kind != "exception" or self._mode_shown:
            self._mode_shown |= outcome.informative
            return None
        self._mode_shown = True
        return mode_behind(triage_worker, outcome.kind)

    def _rounds(self, outline: dict[str, Any]) -> Iterator[Iterable[Block[Step]]]:
        """Each round begins when the one before it has been recorded."""
        total, size = outline["total"], outline["block"]
        share = list(self._share(range(total), size))
        self.listener.planned(self.report, sum(map(len, share)))
        yield (
            functools.partial(self._saved, each)
            for each in self.listener.earlier(self.report)
            # A law that is never drawn has no pytest test, so the first law's test takes its cases.
            if self.subject.settings.law
            in (None, each.law if each.law in outline["laws"] else outline["first"])
        )
        if not share:  # then one case shows the mode, in which the plan may have more blocks
            yield [self._block(range(1), extra=True)]
        elif self.subject.on_cpu:
            # The first case goes alone: it is the quickest to show a gross fault or an interpreter.
            yield [self._block(share[0][:1])]
            share[0] = share[0][1:]
        yield map(self._block, share)
        if not self.report.unexpected:
            yield (self._block(range(_TOP_UP), goal, extra=True) for goal in self._unmet())
        laps = (self._share(range(at, at + total), size) for at in itertools.count(total, total))
        if share and self.report.cases:
            blocks = itertools.takewhile(self._in_time, itertools.chain.from_iterable(laps))
            yield (self._block(itertools.takewhile(self._in_time, each)) for each in blocks)

    def _share(self, indices: range, size: int) -> Iterator[range]:
        """This shard's blocks. They are dealt out whole, because each is compiled once."""
        number, shards = self.subject.settings.part
        starts = range(0, len(indices), size)[number - 1 :: shards]
        return (indices[start : start + size] for start in starts)

    def _in_time(self, _: object) -> bool:
        return time.monotonic() < self._deadline

    def _unmet(self) -> list[str]:
        return [goal for goal in self._required if goal not in self._reached]

    def _block(
        self, indices: Iterable[int], goal: str | None = None, extra: bool = False
    ) -> Block[Step]:
        avoid = self._triage.avoid()

        def steps(worker: Worker) -> Iterator[Step]:
            for index in indices:
                if step := self._step(worker, index, goal, avoid):
                    yield step._replace(extra=extra, goal=goal)
                    if goal in step.outcome.reached:
                        return

        return steps

    def _step(self, worker: Worker, index: int, goal: str | None, avoid: list[str]) -> Step | None:
        """Runs in a thread. Once a hang is known, later ones are not waited out."""
        settings, refusals = self.subject.settings, []
        for attempt in range(_ATTEMPTS):
            drawn = worker.ask(
                "draw", index=index, attempt=attempt, goal=goal, law=settings.law, avoid=avoid
            )
            if drawn is None:
                return None
            trial, history = Trial(**drawn), worker.history[:]
            patience = min(2 * HANG_PATIENCE, settings.timeout) if self._losses["hang"] else None
            outcome = worker.run(trial, patience)
            if outcome.status != "refused":
                break
            refusals.append(outcome.message)
        return Step(refusals, trial, outcome, history, index)

    def _saved(self, trial: Trial, worker: Worker) -> Iterator[Step]:
        """A case that has been edited into something invalid is named, and left out."""
        try:
            for case in (*trial.before, trial.case):
                worker.ask("validate", op=self.report.op, case=case)
        except UsageError as error:
            note = "oracle: a saved case of %s is invalid, and is not run: %s"
            logging.getLogger("oracle").warning(note, self.report.name, error)
            return
        history = worker.history[:]
        yield Step([], trial, worker.run(trial), history, extra=True)

    def _measure_waivers(self, pool: WorkerPool) -> None:
        report = self.report
        if not self.subject.compiled_only and not report.unexpected:
            avoid = [name for each in report.findings for name in each.needs[:1]]
            blocks = (functools.partial(tolerance, waiver, avoid) for waiver in report.waived)
            report.tolerates = dict(pool.in_order(blocks, _BLOCKS_AHEAD))

    def _record(self, step: Step) -> None:
        report, outcome = self.report, step.outcome
        report.sources |= {
            name: each for name, each in outcome.sources.items() if name not in report.sources
        }
        report.compiled_for = sorted({*report.compiled_for, *outcome.compiled_for})
        self._reached.update(
            each for each in outcome.reached if not step.extra or each == step.goal
        )
        report.reached = [goal for goal in self._goals if goal in self._reached]
        report.not_reached = [goal for goal in self._goals if goal not in self._reached]
        if not step.extra:
            self._count_refusals(step.refusals)
            tally(report, step.trial, outcome)
            self.listener.advanced(report)
        if outcome.status == "failed":
            self._investigate(step)

    def _count_refusals(self, reasons: list[str]) -> None:
        refused = self.report.refused
        self.report.planned += 1
        self._first_refused += bool(reasons)
        self.report.refused_share = round(self._first_refused / self.report.planned, 4)
        for reason in reasons:
            reason = reason if reason in refused or len(refused) < _MAX_REASONS else "other"
            refused[reason] = refused.get(reason, 0) + 1

    def _investigate(self, step: Step) -> None:
        report, outcome = self.report, step.outcome
        if outcome.kind in self._losses:
            self._losses[outcome.kind] += 1
        seconds = round(time.monotonic() - self._started, 2)
        if not report.findings and not self._triage.excuses:
            self.listener.failing(report, outcome.message)
        if finding := self._triage.consider(Failure(step.trial, outcome), step.history):
            if step.extra and self._reason_to_stop():
                tally(report, step.trial, outcome)
            finding.after_cases, finding.after_seconds = report.cases, seconds
            finding.index = step.at
            self.listener.found(report, finding)

    def _reason_to_stop(self) -> str | None:
        report = self.report
        if report.unexpected and self.subject.settings.fail_fast:
            return "stopped at the first finding"
        if len(report.unexpected) >= MAX_FINDINGS:
            return f"stopped at {MAX_FINDINGS} findings"
        for kind, most in _MAX_LOSSES.items():
            if self._losses[kind] >= most:
                return f"stopped after {most} cases that ended in a {kind}"
        if report.planned >= _GIVE_UP_REFUSED and not told_anything(report):
            return why_unjudged(report)
        return None

    def _conclude(self) -> None:
        report = self.report
        if not told_anything(report):
            report.verdict, report.reason = (
                "not_run",
                why_unjudged(report) if report.planned else NO_SHARE,
            )
        elif report.vacuous == report.cases:
            report.reason = "under these `numerics` every bound was too wide to tell anything"
        elif report.judged_too_few and self._speaks_for_the_plan and not report.unexpected:
            report.reason = why_too_few(report)
        elif self._unmet() and not report.unexpected:
            report.reason = f"no case was judged with {', '.join(self._unmet())}"
        else:
            grant_pass(report, self.subject.settings)

    @property
    def _speaks_for_the_plan(self) -> bool:
        """A small shard, or a lesser law, leaves the share that was judged to the whole run."""
        settings = self.subject.settings
        fair = settings.part[1] == 1 or self.report.planned >= _FAIR_SAMPLE
        return fair and settings.law in (None, self._first_law)
