"""What the scenarios' workers have in common, on the engine's side."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from oracle.core.results import Finding, Outcome, Trial
from oracle.engine.client import Worker
from oracle.engine.finder import FoundKernel

T = TypeVar("T")


class ScenarioWorker(Worker):
    """Its trials are a scenario's, which has `laws` of its own and makes each call once."""

    laws: tuple[str, ...]

    def run(self, trial: Trial, timeout: float | None = None, lifted: str | None = None) -> Outcome:
        if trial.law not in self.laws or trial.repeats > 1:
            return Outcome("refused", f"the law {trial.law!r} does not apply to this scenario")
        for case in trial.before:
            self.play(Trial(trial.law, case), timeout)
        return self.play(Trial(trial.law, trial.case), timeout)

    def play(self, trial: Trial, timeout: float | None) -> Outcome:
        return self._run(trial, timeout, None)

    def extra(self, request: Callable[[], T]) -> None:
        """A picture, a script and an op's explanation are of one call, so a scenario has none."""

    def complete(self, finding: Finding) -> None:
        """A scenario's facts and descriptions have several lines. All but the first are details."""
        finding.headline, *facts = finding.headline.splitlines()
        finding.smallest, *steps = finding.smallest.splitlines()
        finding.details = "\n".join([*steps, *facts, *finding.details]).splitlines()


def renamed(kernel: FoundKernel, name: str, op: str) -> FoundKernel:
    """The kernel with a report of its own."""
    return replace(kernel, report=replace(copy.deepcopy(kernel.report), name=name, op=op))
