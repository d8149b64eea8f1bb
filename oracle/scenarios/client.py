"""What the scenarios' workers and searches have in common, on the engine's side."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from oracle.core.results import Finding, Outcome, Recipe, Trial
from oracle.engine.client import Worker
from oracle.engine.finder import FoundKernel
from oracle.engine.messages import Outline
from oracle.engine.search import Attempts, Search
from oracle.engine.settings import INTERPRETED_SHARE
from oracle.engine.verdict import CannotRun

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


class ScenarioSearch(Search):
    """It ends at its first finding. Index 0 reaches the goals, so only its shard must do so."""

    most_findings = 1

    @property
    def pace(self) -> float:
        """The share of an effort's work that the kernel gets."""
        if self.worker.spec.compiled_only:
            raise CannotRun("it compiles, but cannot run here, so no value was checked")
        return INTERPRETED_SHARE if self.worker.spec.interpreted else 1

    def begin(self, outline: Outline) -> Attempts:
        return super().begin(outline if self.settings.leads else outline._replace(required=()))

    def unmasked(self, case: Recipe) -> Recipe:
        """The case without the hazards of known failures, which would hide any other."""
        avoid = self.triage.avoid()
        return self.worker.ask.strip(case, avoid) if avoid else case


def renamed(kernel: FoundKernel, name: str, op: str) -> FoundKernel:
    """The kernel with a report of its own."""
    return replace(kernel, report=replace(copy.deepcopy(kernel.report), name=name, op=op))
