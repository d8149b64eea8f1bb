"""What the scenarios' searches share: the tally, the verdict, and pinning a failure down."""

from __future__ import annotations

import contextlib
import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from oracle.core.results import Finding, Outcome, Recipe, Trial
from oracle.engine.listener import Listener
from oracle.engine.survey import FoundKernel
from oracle.engine.verdict import NO_HARDWARE, tally, why_too_few, why_unjudged
from oracle.scenarios.player import INTERPRETED, Failure, Player

_HANG_SECONDS = 5  # of patience, while a hang is being shrunk


class _Stop(BaseException):
    """Ends a search, also from inside Hypothesis."""


def renamed(candidate: FoundKernel, name: str, op: str) -> FoundKernel:
    """The candidate with a report of its own."""
    return replace(candidate, report=replace(copy.deepcopy(candidate.report), name=name, op=op))


class Search(ABC):
    """Ends at its first finding. The `clerk` draws, simplifies and describes cases."""

    optional_goals: tuple[str, ...] = ()  # those that a pass may leave unreached

    def __init__(self, candidate: FoundKernel, clerk: Player, listener: Listener) -> None:
        self.candidate = candidate
        self.report = candidate.report
        self.settings = clerk.subject.settings
        self.clerk = clerk
        self.listener = listener
        self.earlier: list[Recipe] = []  # the cases that these processes have run

    @abstractmethod
    def explore(self) -> None:
        """Set the goals in `report.not_reached`, and `check` each case."""

    @abstractmethod
    def attempt(self, trial: Trial, patience: float | None = None) -> Outcome: ...

    @abstractmethod
    def reset(self) -> None:
        """The next attempt gets fresh processes."""

    def printed(self) -> str:
        """What the kernels printed in the last attempt."""
        return self.clerk.printed

    def run(self) -> None:
        with self._concluding():
            self.explore()

    def replay(self, trial: Trial) -> None:
        with self._concluding():
            self._record(trial, outcome := self.afresh(trial))
            if printed := self.printed():
                self.report.printed = printed
                self.listener.printed(self.report, printed)
            if outcome.status == "failed":
                self._found(self.explain(Failure(self.clerk, trial, outcome)))

    def check(self, trial: Trial) -> Outcome:
        """Returns only if the trial did not fail."""
        self._record(trial, outcome := self.attempt(trial))
        if outcome.status == "failed":
            self.listener.failing(self.report, outcome.message)
            self._found(self.investigate(Failure(self.clerk, trial, outcome)))
            raise _Stop
        self.earlier.append(trial.case)
        return outcome

    def afresh(self, trial: Trial, patience: float | None = None) -> Outcome:
        self.reset()
        for case in trial.before:
            self.attempt(Trial(trial.law, case), patience)
        return self.attempt(trial, patience)

    def investigate(self, failure: Failure) -> Finding:
        """Shrink in warm processes, which is quick, if fresh ones then fail in the same way."""
        hangs = failure.outcome.kind == "hang"
        patience = min(self.settings.timeout, _HANG_SECONDS) if hangs else None
        afresh, first = partial(self.afresh, patience=patience), failure.trial
        histories: list[list[Recipe]] = [[], self.earlier[-1:], self.earlier]
        if not any(failure.recurs(afresh, replace(first, before=each)) for each in histories):
            finding = failure.finding([])
            finding.details.append("It did not fail again when the same calls were repeated.")
            return finding
        warm = copy.copy(failure)
        if not failure.trial.before and not hangs:
            warm.shrink(self.attempt)
        if warm.trial == failure.trial or not failure.recurs(afresh, warm.trial):
            failure.shrink(afresh)
        return self.explain(failure)

    def explain(self, failure: Failure) -> Finding:
        """Conditions are not tried where each try costs a timeout, or could also undo a state."""
        untried = failure.outcome.kind == "hang" or failure.trial.before
        finding = failure.finding([] if untried else failure.needs(self.afresh))
        if failure.trial.before:
            finding.details.append("It fails only after other cases, which the saved case holds.")
        return finding

    @contextlib.contextmanager
    def _concluding(self) -> Iterator[None]:
        report, started = self.report, time.monotonic()
        try:
            with contextlib.suppress(_Stop):
                yield
                missed = [goal for goal in report.not_reached if goal not in self.optional_goals]
                if report.verdict == "incomplete" and missed:
                    report.reason = f"no judged case had {', '.join(missed)}"
                elif report.verdict == "incomplete" and report.judged_too_few:
                    report.reason = why_too_few(report)
                elif report.verdict == "incomplete":
                    report.verdict, report.reason = "pass", None
        finally:
            self.reset()
            self.clerk.reset()
            report.seconds = round(time.monotonic() - started, 2)

    def _record(self, trial: Trial, outcome: Outcome) -> None:
        """Count an outcome, and give the verdict that the search deserves if it ends here."""
        report = self.report
        if outcome.measures.get(INTERPRETED):
            report.mode = "interpreted"
            if self.settings.require_hardware:
                report.verdict, report.reason = "not_run", NO_HARDWARE
                raise _Stop
        report.planned += 1
        tally(report, trial, replace(outcome, measures={}))
        if outcome.status == "refused":
            report.refused[outcome.message] = report.refused.get(outcome.message, 0) + 1
        refused = sum(report.refused.values())
        report.refused_share = round(refused / max(refused + report.cases, 1), 4)
        if outcome.informative:
            report.reached = sorted({*report.reached, *outcome.reached})
            report.not_reached = [goal for goal in report.not_reached if goal not in report.reached]
        if outcome.status == "failed":
            report.verdict, report.reason = "fail", None
        elif report.cases:
            report.verdict, report.reason = "incomplete", "the search was cut short"
        else:
            report.verdict, report.reason = "not_run", why_unjudged(report)

    def _found(self, finding: Finding) -> None:
        finding.after_cases = self.report.cases
        self.report.findings.append(finding)
        self.listener.found(self.report, finding)
