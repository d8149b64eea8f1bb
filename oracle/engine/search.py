"""The search for a wrong answer from one kernel."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from oracle.core.results import MATCHES, KernelReport, Outcome, Recipe, Trial
from oracle.engine.crew import Block, in_order
from oracle.engine.listener import Listener
from oracle.engine.shrink import HANG_PATIENCE, Failure
from oracle.engine.subject import Subject, Worker, hired
from oracle.engine.triage import MAX_FINDINGS, TooSlow, Triage

NO_HARDWARE = "hardware is required, and it would run in an interpreter or on the CPU"
_BLOCKS_AHEAD = 16
_ATTEMPTS = 6  # to replace a case that is refused
_GIVE_UP_REFUSED = 200  # indices, all refused
_TOP_UP = 40  # cases for each size or feature that has had none
_MAX_LOSSES = {"crash": 60, "hang": 12}
_MAX_REASONS = 20


class Step(NamedTuple):
    """One index of the plan: the refusals that it met, and its last trial."""

    refusals: list[str]
    trial: Trial
    outcome: Outcome
    history: list[Recipe]


class Search:
    """Runs the plan, and keeps the kernel's report up to date at every step."""

    def __init__(self, subject: Subject, report: KernelReport, listener: Listener) -> None:
        self.subject = subject
        self.report = report
        self.listener = listener
        self._started = time.monotonic()
        self._reached: set[str] = set()
        self._steps = self._first_refused = 0
        self._losses = dict.fromkeys(_MAX_LOSSES, 0)

    def run(self) -> None:
        self.report.verdict, self.report.reason = "incomplete", "the search was cut short"
        try:
            if not self._run_plan():
                if self.subject.settings.require_hardware:
                    self.report.verdict, self.report.reason = "not_run", NO_HARDWARE
                    return
                self.subject = replace(self.subject, interpreted=True)
                self._run_plan()
        except TooSlow:
            self.report.reason = "it is too slow to finish a large case in time; raise --timeout"
        finally:
            if self.report.findings:
                self.report.verdict = "fail"
            self.report.seconds = round(time.monotonic() - self._started, 2)

    def _run_plan(self) -> bool:
        """False if the kernel turns out to be interpreted, which calls for another plan."""
        report = self.report
        with hired(self.subject) as scout:
            outline = scout.ask("outline")
            report.waived, report.untested = outline["waived"], outline["untested"]
            report.not_applicable = outline["not_applicable"]
            self._triage = Triage(scout, report.findings)
            self._goals = outline["goals"]
            self.listener.planned(report, outline["total"])
            # The first case goes alone: it is the quickest to show a gross fault or an interpreter.
            indices, block = range(outline["total"]), outline["block"]
            later = [indices[max(i, 1) : i + block] for i in indices[::block]]
            rounds: list[tuple[list[range], str | None]] = [([indices[:1]], None), (later, None)]
            rounds += [([range(_TOP_UP)], goal) for goal in self._required(outline)]
            for blocks, goal in rounds:
                if goal in self._reached or (goal and report.findings):
                    continue
                with contextlib.closing(self._steps_of(blocks, goal)) as steps:
                    for step in steps:
                        if step.outcome.status == "interpreted":
                            report.mode = "interpreted"
                            return False
                        self._record(step)
                        if reason := self._reason_to_stop():
                            report.verdict = "incomplete" if report.cases else "not_run"
                            report.reason = reason
                            return True
                        if goal in self._reached:
                            break
        self._conclude([goal for goal in self._required(outline) if goal not in self._reached])
        return True

    def _required(self, outline: dict[str, list[str]]) -> list[str]:
        return outline["required"] if self.subject.settings.law in (None, MATCHES) else []

    def _steps_of(self, blocks: Iterable[range], goal: str | None) -> Generator[Step, None, None]:
        def work() -> Iterator[Block[Step]]:
            for indices in blocks:
                yield functools.partial(self._block, indices, goal, self._triage.avoid())

        return in_order(self.subject, work(), _BLOCKS_AHEAD)

    def _block(
        self, indices: range, goal: str | None, avoid: list[str], worker: Worker
    ) -> Iterator[Step]:
        """Runs in a thread. Once a hang is known, later ones are not waited out."""
        settings = self.subject.settings
        for index in indices:
            refusals = []
            for attempt in range(_ATTEMPTS):
                drawn = worker.ask(
                    "draw", index=index, attempt=attempt, goal=goal, law=settings.law, avoid=avoid
                )
                if drawn is None:
                    break
                trial, history = Trial(**drawn), worker.history[:]
                impatient = self._losses["hang"]
                outcome = worker.run(
                    trial, min(2 * HANG_PATIENCE, settings.timeout) if impatient else None
                )
                if outcome.status == "refused":
                    refusals.append(outcome.message)
                if outcome.status != "refused" or attempt == _ATTEMPTS - 1:
                    yield Step(refusals, trial, outcome, history)
                    break

    def _record(self, step: Step) -> None:
        report, outcome = self.report, step.outcome
        self._steps += 1
        self._first_refused += bool(step.refusals)
        report.refused_share = round(self._first_refused / self._steps, 4)
        for reason in step.refusals:
            reason = (
                reason
                if reason in report.refused or len(report.refused) < _MAX_REASONS
                else "other"
            )
            report.refused[reason] = report.refused.get(reason, 0) + 1
        tally(report, step.trial, outcome)
        self._reached.update(outcome.reached)
        report.reached = [goal for goal in self._goals if goal in self._reached]
        report.not_reached = [goal for goal in self._goals if goal not in self._reached]
        self.listener.advanced(report)
        if outcome.status != "failed":
            return
        if outcome.kind in self._losses:
            self._losses[outcome.kind] += 1
        seconds = round(time.monotonic() - self._started, 2)
        if not report.findings:
            self.listener.failing(report, outcome.message)
        if finding := self._triage.consider(Failure(step.trial, outcome), step.history):
            finding.after_cases, finding.after_seconds = report.cases, seconds
            self.listener.found(report, finding)

    def _reason_to_stop(self) -> str | None:
        report = self.report
        if report.findings and self.subject.settings.fail_fast:
            return "stopped at the first finding"
        if len(report.findings) >= MAX_FINDINGS:
            return f"stopped at {MAX_FINDINGS} findings"
        for kind, most in _MAX_LOSSES.items():
            if self._losses[kind] >= most:
                return f"stopped after {most} cases that ended in a {kind}"
        if self._steps >= _GIVE_UP_REFUSED and not report.cases:
            return why_unjudged(report)
        return None

    def _conclude(self, unmet: list[str]) -> None:
        report = self.report
        if not report.cases:
            report.verdict, report.reason = "not_run", why_unjudged(report)
        elif report.vacuous == report.cases:
            report.reason = "under these `numerics` every bound was too wide to tell anything"
        elif unmet and not report.findings:
            report.reason = f"no case was judged with {', '.join(unmet)}"
        else:
            report.verdict, report.reason = "pass", None


def tally(report: KernelReport, trial: Trial, outcome: Outcome) -> None:
    """Count one outcome. Only a case that was judged is a case."""
    report.out_of_memory += outcome.status == "out of memory"
    if outcome.status not in ("passed", "failed"):
        return
    report.cases += 1
    report.laws[trial.law] = report.laws.get(trial.law, 0) + 1
    report.vacuous += outcome.status == "passed" and not outcome.telling
    report.worst_share = max(report.worst_share, round(outcome.share, 4))
    for name, held in outcome.traits.items():
        report.traits[name] = report.traits.get(name, True) and held
    for name, value in outcome.measures.items():
        report.measures[name] = max(report.measures.get(name, 0), round(value, 4))


def why_unjudged(report: KernelReport) -> str:
    if report.out_of_memory or not report.refused:
        return f"no case was judged: {report.out_of_memory} ran out of memory"
    return f"every case was refused: {max(report.refused, key=report.refused.__getitem__)}"
