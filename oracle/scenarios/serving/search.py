"""Finds the kernels that can serve together, and searches each set for a wrong answer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from oracle.core.results import Outcome, Recipe, Trial
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import FoundKernel, KernelFinder
from oracle.engine.messages import Cause, NewService
from oracle.engine.search import Attempts
from oracle.engine.settings import EFFORTS
from oracle.engine.verdict import give
from oracle.scenarios.client import ScenarioSearch, ScenarioWorker, renamed
from oracle.scenarios.serving.scheduler import (
    ALONE,
    FORK,
    LAW,
    ROLLBACK,
    Scheduler,
    Step,
    playable,
    to_json,
)

if TYPE_CHECKING:
    from oracle.scenarios.serving.service import ServingService

NAME = "serving"
LIVES = 3  # of the state machine, for each setup
_WRITE, _ATTENTION, _COPY = "cache_write", "paged_attention", "copy_pages"
_RECURRENT = ("delta_rule", "causal_conv", "ssm")
_SCALES = ("_head_scales", "_scale_cache", "_block_scales", "rotation_signs")  # ends of arguments


def find(
    finder: KernelFinder, targets: Sequence[object]
) -> list[tuple[FoundKernel, Worker | None]]:
    """The sets of kernels that serve together, and those kernels that cannot join any."""
    found = finder.candidates(targets)
    broken = [x for x in found if x.report.op is None and x.report.verdict == "load_error"]
    writes, attentions, copies = (
        [each for each in found if each.report.op == op] for op in (_WRITE, _ATTENTION, _COPY)
    )
    writes = [each for each in writes if "value" in each.arguments or not each.spec]  # not MLA's
    if not broken and not (writes and attentions):
        raise UsageError(
            f"serving takes a {_WRITE} and a {_ATTENTION} kernel, and there is no"
            f" {_ATTENTION if writes else _WRITE}; add one, or name it with another --target"
        )
    sets = [
        [write, attention, *_nearest(attention, copies)[:1]]
        for attention in attentions
        for write in _nearest(attention, _with_its_scales(attention, writes))
    ]
    layers = [each for each in found if each.report.op in _RECURRENT]
    _join(layers, [parts for parts in sets if all(each.spec for each in parts)])
    playing = {id(each) for parts in sets for each in parts}
    idle = [_idle(x) for x in (*filter(_scales, writes), *layers) if id(x) not in playing]
    return [*((each, None) for each in (*broken, *idle)), *map(_together, sets)]


def _scales(kernel: FoundKernel) -> set[str]:
    return {name for name in kernel.arguments if name.endswith(_SCALES)}


def _with_its_scales(attention: FoundKernel, writes: list[FoundKernel]) -> list[FoundKernel]:
    """Other writes may still share an unquantised cache with it."""
    alike = [each for each in writes if _scales(each) == _scales(attention)]
    return alike or [each for each in writes if not _scales(each)] or writes


def _join(layers: list[FoundKernel], sets: list[list[FoundKernel]]) -> None:
    """Add each recurrent layer that can run to the first set of its target, or else of all."""
    for layer in (each for each in layers if each.spec and sets):
        alike = (parts for parts in sets if parts[1].target.label == layer.target.label)
        next(alike, sets[0]).append(layer)


def _idle(kernel: FoundKernel) -> FoundKernel:
    """A kernel that is in no set must not seem to have passed."""
    idle = replace(renamed(kernel, kernel.report.name, NAME), spec=None)
    if kernel.spec:
        give(idle.report, "not_run", "no write and attention that it could serve with run here")
    return idle


def _nearest(to: FoundKernel, others: list[FoundKernel]) -> list[FoundKernel]:
    """Those of its own target, if that has any."""
    return [each for each in others if each.target.label == to.target.label] or others


def _together(parts: list[FoundKernel]) -> tuple[FoundKernel, Worker | None]:
    """If one of the kernels cannot run, its reason stands for them all."""
    leader = next((each for each in parts if not each.spec), parts[1])
    kernel = renamed(leader, "+".join(each.report.name for each in parts), NAME)
    return kernel, ServingWorker(kernel.spec, parts) if kernel.spec else None


class ServingWorker(ScenarioWorker):
    ask: ServingService
    laws = (LAW, ALONE)

    def __init__(self, spec: WorkerSpec, parts: list[FoundKernel]) -> None:
        super().__init__(spec)
        named = [(each.target, each.report.name) for each in parts]
        self.new_service = NewService(f"{__package__}.service:ServingService", (named,))

    def explain(self, trial: Trial, outcome: Outcome, experiments: bool = True) -> Cause | None:
        if not experiments or len(trial.case["steps"]) == 1:
            return None
        self.reset()
        if self.run(Trial(ALONE, trial.case)).status != "passed":
            return None
        detail = (
            "The last step passes if the oracle takes the earlier ones without the kernels:"
            " the result depends on what their earlier calls left behind."
        )
        return Cause(f"earlier-calls-{outcome.symptom}", outcome.message, [detail])


class ServingSearch(ScenarioSearch):
    """An index is a setup: the tour is played on it, and then lives that Hypothesis draws."""

    worker: ServingWorker

    def attempts(self) -> Attempts:
        pace, seed, ask = self.pace, self.settings.seed, self.worker.ask
        total = math.ceil(EFFORTS[self.settings.effort].configurations // 4 * pace)
        yield from self.begin(ask.outline_for(ask.setup(seed, 0)))
        for index in self.indices(total):
            setup = ask.setup(seed, index)
            for life in self._lives(setup, math.ceil(LIVES * pace), hash((seed, index))):
                yield from self._live(setup, life, index)

    def _lives(self, setup: Recipe, count: int, seed: int) -> list[list[Step]]:
        from oracle.scenarios.serving import machine  # it imports Hypothesis

        goals, page_size = self.outline.goals, setup["page_size"]
        forks, rejects = FORK in goals, any(goal.startswith(ROLLBACK) for goal in goals)
        scheduler = functools.partial(Scheduler, page_size, setup["page_seed"])
        tour = (machine.hybrid_tour if "layers" in setup else machine.tour)(page_size)
        wanted = {"fork": forks, "reject": rejects}
        toured = playable(scheduler(), (step for step in tour if wanted.get(step.verb, True)))
        engine = machine.SpeculatingEngine if rejects else machine.ServingEngine
        return [toured, *machine.lives(lambda: engine(scheduler(), forks), count, seed)]

    def _live(self, setup: Recipe, life: list[Step], index: int) -> Attempts:
        """A trial for each step. After a known hazard the life goes on without that hazard."""
        for count in range(1, len(life) + 1):
            avoid = self.triage.avoid()
            case = self.unmasked(setup | {"steps": to_json(life[:count])})
            yield (attempt := self.attempt(Trial(LAW, case), index))
            if attempt.outcome.status != "passed" and self.triage.avoid() == avoid:
                return
