"""What a worker does for the serving scenario.

A case is a setup's fields and `steps`. That of a hybrid model also has `layers`: the op and
the setup of each recurrent layer, by the name of its kernel.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from random import Random

from oracle.core.caller import Caller
from oracle.core.case import Case, require
from oracle.core.compare import Score
from oracle.core.paged.op import heads_in_words
from oracle.core.results import Outcome, Recipe, Trial
from oracle.declare import Kernel, Unsupported, UsageError
from oracle.engine import discovery
from oracle.engine.messages import Feature, Move, Outline, Send, Stage
from oracle.engine.targets import Target
from oracle.engine.worker import loading, neighbours
from oracle.engine.worker.service import Service
from oracle.engine.worker.trials import passed
from oracle.ops.attention.case import AttentionCase
from oracle.ops.state.case import StateCase
from oracle.ops.state.op import StateOp
from oracle.scenarios.serving import scheduler
from oracle.scenarios.serving.deployment import Deployment, Part
from oracle.scenarios.serving.recurrent import Layers, StateKernel
from oracle.scenarios.serving.scheduler import ALONE, GOALS, LAW, OWN_COPY, SHARING, Scheduler, Step
from oracle.scenarios.serving.session import Session

_FEWER_STEPS = Move(Stage.ITEMS, "steps")
_FEWER_LAYERS = Move(Stage.ITEMS, "layers")
_OF_A_LAYER = (Stage.CONDITIONS, Stage.SIZES, Stage.CHOICES)  # its values stay ordinary


class ServingService(Service):
    """`parts` has the target and the name of the write, the attention, and any others."""

    def __init__(self, send: Send, parts: list[tuple[Target, str]]) -> None:
        super().__init__(send)
        self._parts = parts
        self._recurrent: dict[str, StateKernel] = {}
        self._session: Session | None = None  # the latest, unless it failed

    def setup(self, seed: int, index: int) -> Recipe:
        """On the first setup, the tour can reach every goal."""
        rng = Random(f"{seed} {index}")
        setup = self.deployment.draw(rng, roomy=not index).to_json()
        layers = {name: (kernel, kernel.draw(rng)) for name, kernel in self._recurrent.items()}
        return _with_layers(setup, layers)

    def outline_for(self, setup: Recipe) -> Outline:
        """The goals are those that the tour can reach on this setup."""
        parts = self.deployment.parts
        waived = sorted({hazard for part in parts for hazard in part.caller.op.options.assumes})
        idle = SHARING if "no_prefix" in waived else SHARING[1:] if setup["page_size"] < 3 else ()
        required = [goal for goal in GOALS if goal not in idle]
        for kernel, layer in self._layers(setup).values():
            required += kernel.goals(layer)
            waived = sorted({*waived, *kernel.op.options.assumes})
        goals = [*required, OWN_COPY] if self.deployment.copy else required
        return Outline([LAW], goals=goals, required=required, waived=waived)

    def run(self, trial: Trial, lifted: str | None = None) -> Outcome:
        """Play a case. If it only adds a step to the last one, that session goes on."""
        (setup, steps), alone = self._parsed(trial.case), trial.law == ALONE

        def play() -> Outcome:
            if refusal := self.deployment.refusal(setup):
                raise Unsupported(refusal)
            session, self._session, layers = self._session, None, self._layers(trial.case)
            so_far = session and (session.setup, session.layers, session.steps)
            if alone or not session or so_far != (setup, layers, steps[:-1]):
                session = Session(self.deployment, setup, layers)
            score, reached = Score(), set[str]()
            for number in range(len(session.steps) + 1, len(steps) + 1):
                reached |= session.take(steps[number - 1], rehearsed=alone and number < len(steps))
                score |= session.score
            self._session = session
            return passed(score, reached)

        return self._judged(play)

    def validate(self, case: Recipe) -> None:
        self._parsed(case)
        self._layers(case)

    def conditions(self, case: Recipe) -> list[Feature]:
        found = super().conditions(case)
        for name, (kernel, layer) in self._layers(case).items():
            others = ((x, self._with(case, name, x.without)) for x in kernel.op.conditions(layer))
            found += [Feature(x.name, x.phrase, other, x.waiver) for x, other in others]
        return found

    def strip(self, case: Recipe, unwanted: Sequence[str]) -> Recipe:
        layers = {
            name: (kernel, neighbours.stripped(kernel.op, layer, set(unwanted)))
            for name, (kernel, layer) in self._layers(case).items()
        }
        return _with_layers(super().strip(case, unwanted), layers)

    def moves(self, case: Recipe) -> list[Move]:
        of_layers = dict.fromkeys(move for move, _, _ in self._simpler_layers(case))
        moves = [_FEWER_LAYERS, _FEWER_STEPS, *super().moves(case), *of_layers]
        return sorted(moves, key=lambda move: move.stage)

    def simpler(self, case: Recipe, move: Move) -> list[Recipe]:
        if move == _FEWER_STEPS:
            return self._with_fewer_steps(case)
        if move == _FEWER_LAYERS:
            layers = self._layers(case)
            return [_with_layers(case, {x: layers[x] for x in layers if x != y}) for y in layers]
        others = [
            self._with(case, x, y) for each, x, y in self._simpler_layers(case) if each == move
        ]
        return list(filter(None, others)) if others else super().simpler(case, move)

    def _with_fewer_steps(self, case: Recipe) -> list[Recipe]:
        setup, steps = self._parsed(case)
        shorter = scheduler.shorter(steps, setup.page_size)
        lists = (scheduler.playable(_scheduler(setup), each) for each in shorter)
        return [
            case | {"steps": scheduler.to_json(each)} for each in lists if each and each != steps
        ]

    def nearby(self, case: Recipe) -> dict[str, Recipe]:
        return {}

    def describe(self, case: Recipe) -> str:
        """The setup, and then a line for each recurrent layer and each step."""
        setup, steps = self._parsed(case)
        pool = self.deployment.attends.describe_pool(setup, heads_in_words(*setup.heads))
        engine = _scheduler(setup)
        lines = (f"  {n}. {scheduler.narrated(engine, step)}" for n, step in enumerate(steps, 1))
        layers = (f"  {x.part.name}: {x.describe(y)}" for x, y in self._layers(case).values())
        return "\n".join([pool, *layers, *lines])

    def has_interpreted_kernels(self) -> bool:
        return False  # there is no plan of single calls that could show it

    def _bind(self, kernel: Kernel) -> None:
        paged, self._recurrent = [], {}
        for target, name in self._parts:
            caller = Caller(*self.runner_for(self._kernel(target, name)))
            if isinstance(caller.op, StateOp):
                name = f"{target.label}:{name}" if name in self._recurrent else name
                self._recurrent[name] = StateKernel(Part(name, caller))
            else:
                paged.append(Part(name, caller))
        self.deployment = Deployment(*paged)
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
        setup = self.op.parse({key: case[key] for key in case if key not in ("steps", "layers")})
        steps = scheduler.parse_steps(case.get("steps"))
        allowed = scheduler.playable(_scheduler(setup), steps)
        require(allowed == steps, "the case has a step that no engine could take; save it again")
        return setup, steps

    def _layers(self, case: Recipe) -> Layers:
        """Each with the kernel of its name, or else with another that takes its setup."""
        given, layers = case.get("layers", {}), Layers()
        named = isinstance(given, dict) and all(isinstance(x, dict) for x in given.values())
        require(named, "layers should have an op and its setup for each name")
        for name, recipe in given.items():
            fields, op = {key: recipe[key] for key in recipe if key != "op"}, recipe.get("op")
            kernels = sorted(self._recurrent.values(), key=lambda each: each.part.name != name)
            pairs = ((each, each.op.parse(fields)) for each in kernels if each.op.name == op)
            taken = next((pair for pair in pairs if not pair[0].op.refusal(pair[1])), None)
            if not taken:
                raise UsageError(f"no kernel of these targets takes the {op} of the layer {name}")
            layers[name] = taken
        return layers

    def _with(self, case: Recipe, name: str, setup: StateCase) -> Recipe | None:
        """The case with another setup of one layer, if its kernel takes that."""
        layers = self._layers(case)
        layers[name] = (kernel := layers[name][0]), setup
        return _with_layers(case, layers) if neighbours.takes(kernel.op, setup) else None

    def _simpler_layers(self, case: Recipe) -> Iterator[tuple[Move, str, StateCase]]:
        for name, (kernel, setup) in self._layers(case).items():
            for move, other in neighbours.simpler(kernel.op, setup):
                if move.stage in _OF_A_LAYER:
                    yield move._replace(name=f"{move.name} of {name}"), name, other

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


def _with_layers(case: Recipe, layers: Layers) -> Recipe:
    recipes = {name: {"op": x.op.name, **setup.to_json()} for name, (x, setup) in layers.items()}
    rest = {key: case[key] for key in case if key != "layers"}
    return rest | {"layers": recipes} if layers else rest


def _scheduler(setup: AttentionCase) -> Scheduler:
    return Scheduler(setup.page_size, setup.page_seed)
