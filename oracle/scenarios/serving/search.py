"""Finds the kernels that can serve together, and searches each set for a wrong answer."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from oracle.core.results import Finding, Outcome, Recipe, Trial
from oracle.declare import UsageError
from oracle.engine.listener import Listener
from oracle.engine.settings import EFFORTS, INTERPRETED_SHARE
from oracle.engine.survey import FoundKernel, Survey
from oracle.scenarios.player import Failure, Player
from oracle.scenarios.search import Search, renamed
from oracle.scenarios.serving.scheduler import (
    ALONE,
    GOALS,
    LAW,
    OWN_COPY,
    SHARING,
    Scheduler,
    Step,
    playable,
)

NAME = "serving"
LIVES = 3  # of the state machine, for each setup
_WRITE, _ATTENTION, _COPY = "cache_write", "paged_attention", "copy_pages"


def searches(
    survey: Survey, specs: Iterable[Any], listener: Listener
) -> list[Search | FoundKernel]:
    """One for each attention with each write: those of its own target, if that has any."""
    found = survey.candidates(specs)
    broken = [c for c in found if c.report.op is None and c.report.verdict == "load_error"]
    writes, attentions, copies = (
        [each for each in found if each.report.op == op] for op in (_WRITE, _ATTENTION, _COPY)
    )
    if not broken and not (writes and attentions):
        raise UsageError(
            f"serving takes a {_WRITE} and a {_ATTENTION} kernel, and there is no"
            f" {_ATTENTION if writes else _WRITE}; add one, or name it with another --target"
        )
    sets = [
        [write, attention, *_nearest(attention, copies)[:1]]
        for attention in attentions
        for write in _nearest(attention, writes)
    ]
    return [*broken, *(_together(parts, listener) for parts in sets)]


def _nearest(to: FoundKernel, others: list[FoundKernel]) -> list[FoundKernel]:
    return [each for each in others if each.target.label == to.target.label] or others


def _together(parts: list[FoundKernel], listener: Listener) -> Search | FoundKernel:
    """If one of the kernels cannot run, its reason stands for them all."""
    leader = next((each for each in parts if not each.subject), parts[1])
    candidate = renamed(leader, "+".join(each.report.name for each in parts), NAME)
    return ServingSearch(candidate, parts, listener) if candidate.subject else candidate


class ServingSearch(Search):
    """For each of a few setups: the tour, and then lives that Hypothesis draws."""

    optional_goals = (OWN_COPY,)

    def __init__(
        self, candidate: FoundKernel, parts: list[FoundKernel], listener: Listener
    ) -> None:
        assert candidate.subject
        named = json.dumps([[vars(each.target), each.report.name] for each in parts])
        player = Player(candidate.subject, f"{__package__}.service", parts=named)
        super().__init__(candidate, player, listener)
        self._goals = [*GOALS, *([OWN_COPY] if len(parts) > 2 else [])]
        self._over = False

    def attempt(self, trial: Trial, patience: float | None = None) -> Outcome:
        return self.clerk.run(trial, patience)

    def reset(self) -> None:
        self.clerk.reset()

    def explore(self) -> None:
        self.report.waived = self.clerk.ask("outline")["waived"]
        count = EFFORTS[self.settings.effort].configurations // 4
        self.listener.planned(self.report, count)
        for index in range(count):
            if index < count * self._pace:
                self._serve(index)
            self.listener.advanced(self.report)

    def explain(self, failure: Failure) -> Finding:
        finding, trial = super().explain(failure), failure.trial
        follows = bool(trial.before) or len(trial.case["steps"]) > 1
        if follows and self.afresh(Trial(ALONE, trial.case)).status == "passed":
            finding.explained, finding.cause = True, f"earlier-calls-{finding.cause}"
            finding.details.append(
                "The last step passes if the oracle takes the earlier ones without the kernels:"
                " the result depends on what their earlier calls left behind."
            )
        return finding

    @property
    def _pace(self) -> float:
        return INTERPRETED_SHARE if self.report.mode == "interpreted" else 1

    def _serve(self, index: int) -> None:
        from oracle.scenarios.serving.machine import ServingEngine, explore, tour  # Hypothesis

        setup = self.clerk.ask("draw", seed=self.settings.seed, index=index)
        forks, page_size = "no_prefix" not in self.report.waived, setup["page_size"]
        if index == 0:
            idle = SHARING if not forks else SHARING[1:] if page_size < 3 else ()
            self.report.not_reached = [goal for goal in self._goals if goal not in idle]
        scheduler = partial(Scheduler, page_size, setup["page_seed"])
        check = partial(self._take_last, setup)
        steps = playable(scheduler(), (s for s in tour(page_size) if forks or s.verb != "fork"))
        for count in range(len(steps)):
            check(steps[: count + 1])
        seed, lives = hash((self.settings.seed, index)), math.ceil(LIVES * self._pace)
        explore(lambda: ServingEngine(scheduler(), check, forks), lives, seed)

    def _take_last(self, setup: Recipe, steps: list[Step]) -> None:
        """A life is over once one of its steps was not judged."""
        if len(steps) > 1:
            if self._over:
                return
            self.earlier.pop()  # the same life, one step shorter
        self._over = self.check(Trial(LAW, setup | {"steps": list(steps)})).status != "passed"
