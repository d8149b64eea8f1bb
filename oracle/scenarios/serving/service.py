"""What a worker does for the serving scenario. A case is a setup's fields and `steps`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from random import Random

from oracle.core.caller import Caller
from oracle.core.case import Case, require
from oracle.core.compare import Score
from oracle.core.paged.op import heads_in_words
from oracle.core.results import Outcome, Recipe, Trial
from oracle.declare import Kernel, Unsupported
from oracle.engine import discovery
from oracle.engine.messages import Move, Outline, Send, Stage
from oracle.engine.targets import Target
from oracle.engine.worker import loading, neighbours
from oracle.engine.worker.service import Service
from oracle.engine.worker.trials import passed
from oracle.ops.attention.case import AttentionCase
from oracle.scenarios.serving import scheduler
from oracle.scenarios.serving.deployment import Deployment, Part
from oracle.scenarios.serving.scheduler import ALONE, GOALS, LAW, OWN_COPY, SHARING, Scheduler, Step
from oracle.scenarios.serving.session import Session

_FEWER_STEPS = Move(Stage.ITEMS, "steps")


class ServingService(Service):
    """`parts` has the target and the name of the write, the attention and perhaps a copy."""

    def __init__(self, send: Send, parts: list[tuple[Target, str]]) -> None:
        super().__init__(send)
        self._parts = parts
        self._session: Session | None = None  # the latest, unless it failed

    def setup(self, seed: int, index: int) -> Recipe:
        """On the first setup, the tour can reach every goal."""
        return self.deployment.draw(Random(f"{seed} {index}"), roomy=not index).to_json()

    def outline_for(self, setup: Recipe) -> Outline:
        """The goals are those that the tour can reach on this setup."""
        parts = self.deployment.parts
        waived = sorted({hazard for part in parts for hazard in part.caller.op.options.assumes})
        idle = SHARING if "no_prefix" in waived else SHARING[1:] if setup["page_size"] < 3 else ()
        required = [goal for goal in GOALS if goal not in idle]
        goals = [*required, OWN_COPY] if self.deployment.copy else required
        return Outline([LAW], goals=goals, required=required, waived=waived)

    def run(self, trial: Trial, lifted: str | None = None) -> Outcome:
        """Play a case. If it only adds a step to the last one, that session goes on."""
        (setup, steps), alone = self._parsed(trial.case), trial.law == ALONE

        def play() -> Outcome:
            if refusal := self.deployment.refusal(setup):
                raise Unsupported(refusal)
            session, self._session = self._session, None
            if alone or not session or (session.setup, session.steps) != (setup, steps[:-1]):
                session = Session(self.deployment, setup)
            score, reached = Score(), set[str]()
            for number in range(len(session.steps) + 1, len(steps) + 1):
                reached |= session.take(steps[number - 1], rehearsed=alone and number < len(steps))
                score |= session.score
            self._session = session
            return passed(score, reached)

        return self._judged(play)

    def moves(self, case: Recipe) -> list[Move]:
        return [_FEWER_STEPS, *super().moves(case)]

    def simpler(self, case: Recipe, move: Move) -> list[Recipe]:
        if move != _FEWER_STEPS:
            return super().simpler(case, move)
        setup, steps = self._parsed(case)
        shorter = scheduler.shorter(steps, setup.page_size)
        lists = (scheduler.playable(_scheduler(setup), each) for each in shorter)
        return [
            case | {"steps": scheduler.to_json(each)} for each in lists if each and each != steps
        ]

    def nearby(self, case: Recipe) -> dict[str, Recipe]:
        return {}

    def describe(self, case: Recipe) -> str:
        """The setup, and then a line for each step."""
        setup, steps = self._parsed(case)
        pool = self.deployment.attends.describe_pool(setup, heads_in_words(*setup.heads))
        engine = _scheduler(setup)
        lines = (f"  {n}. {scheduler.narrated(engine, step)}" for n, step in enumerate(steps, 1))
        return "\n".join([pool, *lines])

    def has_interpreted_kernels(self) -> bool:
        return False  # there is no plan of single calls that could show it

    def _bind(self, kernel: Kernel) -> None:
        parts = (Part(x, Caller(*self.runner_for(self._kernel(at, x)))) for at, x in self._parts)
        self.deployment = Deployment(*parts)
        self.op = self.deployment.attends

    def _kernel(self, target: Target, name: str) -> Kernel:
        """A file is never loaded twice: its kernels may share state, as they do in an engine."""
        if target == self.target:
            return self.kernels[name]
        for module in list(sys.modules.values()) if target.file else ():
            loaded = getattr(module, "__dict__", {}).get("__file__") == target.file
            if loaded and (found := discovery.kernels_of(module)[0].get(name)):
                return found
        return loading.load(target)[0][name]

    def _parsed(self, case: Recipe) -> tuple[AttentionCase, list[Step]]:
        setup = self.deployment.attends.parse({key: case[key] for key in case if key != "steps"})
        steps = scheduler.parse_steps(case.get("steps"))
        allowed = scheduler.playable(_scheduler(setup), steps)
        require(allowed == steps, "the case has a step that no engine could take; save it again")
        return setup, steps

    def _case(self, recipe: Recipe) -> Case:
        return self._parsed(recipe)[0]

    def _recipe(self, case: Case, origin: Recipe) -> Recipe | None:
        """The steps were laid out for one page size, so that stays."""
        assert isinstance(case, AttentionCase)
        fits = case.page_size == origin["page_size"] and neighbours.takes(self.op, case)
        return origin | case.to_json() if fits and not self.deployment.refusal(case) else None

    def _neighbours(self, case: Recipe) -> Iterator[tuple[Move, Case]]:
        """A setup has no lengths to shrink, and its values must let every token count."""
        wanted = (Stage.CONDITIONS, Stage.CHOICES)
        return (each for each in super()._neighbours(case) if each[0].stage in wanted)


def _scheduler(setup: AttentionCase) -> Scheduler:
    return Scheduler(setup.page_size, setup.page_seed)
