"""What a worker can tell of a case."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

import torch

from oracle.core import registry
from oracle.core.buffer import VIEWS
from oracle.core.case import Case, digest, tensors_in
from oracle.core.op import OPTIONS, Op, takes
from oracle.core.results import Recipe, SavedCase, Trial
from oracle.core.sizes import Size
from oracle.engine.clues import Clues, Variation
from oracle.engine.messages import Choice, Feature, Move
from oracle.engine.worker import kin, neighbours, study, variation
from oracle.engine.worker.runner import Runner, out_of_memory
from oracle.runtimes import autotune

T = TypeVar("T")
_KIN = 6  # drawn cases on which a claim is tested
_SMALL_BYTES = 2**20


class Questions:
    """The requests of a `Service` that need no plan. A few call the kernel, to study a failure."""

    op: Op
    runner: Runner
    interpreted_launches: int

    def validate(self, case: Recipe) -> None:
        self._case(case)

    def conditions(self, case: Recipe) -> list[Feature]:
        return [
            Feature(each.name, each.phrase, self._recipe(each.without, case), each.waiver)
            for each in self.op.conditions(self._case(case))
        ]

    def strip(self, case: Recipe, unwanted: Sequence[str]) -> Recipe:
        bare = neighbours.stripped(self.op, self._case(case), set(unwanted))
        return self._recipe(bare, case) or case

    def moves(self, case: Recipe) -> list[Move]:
        """The ways in which the case can shrink, in the order in which to try them."""
        moves = dict.fromkeys(move for move, _ in self._neighbours(case))
        return sorted(moves, key=lambda move: move.stage)

    def simpler(self, case: Recipe, move: Move) -> list[Recipe]:
        recipes = (self._recipe(x, case) for each, x in self._neighbours(case) if each == move)
        return [recipe for recipe in recipes if recipe and recipe != case]

    def nearby(self, case: Recipe) -> dict[str, Recipe]:
        found = self.op.nearby(self._case(case))
        return {phrase: recipe for phrase, other in found if (recipe := self._recipe(other, case))}

    def choices(self, case: Recipe) -> list[Choice]:
        found, parsed = [], self._case(case)
        for axis in self.op.sized():
            others = neighbours.variants(self.op, parsed, axis)
            recipes = filter(None, (self._recipe(other, case) for _, other in others))
            option = None if axis in self.op.declared() else _option(self.op, axis)
            found.append(Choice(axis, option, [(each[axis], each) for each in recipes]))
        return found

    def describe(self, case: Recipe) -> str:
        parsed = self._case(case)
        views = (f"{name} as {VIEWS[view]}" for name, view in parsed.views.items())
        return ", ".join([self.op.describe(parsed), *views])

    def is_small(self, case: Recipe) -> bool | None:
        """Whether no kernel has cause to run out of memory on it. None if it cannot be built."""
        if (parsed := self._case(case)).huge:
            return False
        if (inputs := _if_it_fits(lambda: self.op.build(parsed))) is None:
            return None
        return sum(each.nbytes for each in tensors_in(inputs)) <= _SMALL_BYTES

    def like(self, case: Recipe, other: Recipe) -> Recipe | None:
        """`other` without the features and hazards that the case lacks."""
        found = kin.like(self.op, self._case(case), self._case(other))
        return found.to_json() if found else None

    def bolder(self, case: Recipe, origin: Recipe, need: str, any_features: bool) -> list[Recipe]:
        """Cases with larger values or sizes, and like this one without the `need`."""
        op, parsed = self.op, self._case(case)

        def bare(others: Iterable[Case]) -> Iterator[Case]:
            return filter(None, (kin.without(op, parsed, x, need, any_features) for x in others))

        drawn = [*islice(bare(kin.draws(op, parsed, self._small)), _KIN)]
        found = [*bare(kin.louder(op, parsed, drawn)), *drawn, *bare([self._case(origin)])]
        return [each.to_json() for each in found]

    def typical(self, case: Recipe) -> list[Recipe]:
        """Cases with the same conditions, as a search would draw them."""
        drawn = kin.typical(self.op, self._case(case), self._small)
        return [each.to_json() for each in islice(drawn, _KIN)]

    def clues(self, trial: Trial, origin: Recipe, accounts: bool) -> Clues:
        """`origin` is the case that it was shrunk from. Without `accounts`, only the facts."""

        def gather(case: Case) -> Clues:
            first = self._case(origin)
            larger = None if first == case or first.huge else kin.like(self.op, case, first)
            drawn = islice(kin.typical(self.op, case, self._small), _KIN - 2)
            longer = islice(kin.longer(self.op, case, self._small), 2)
            others = [*filter(None, [larger]), *drawn, *longer]
            return study.clues(self.op, self.runner, case, others, accounts)

        return self._studied(trial, gather) or Clues()

    def culprit(self, trial: Trial) -> Recipe | None:
        """The case of the call at which a law of several calls fails."""
        found = self._studied(trial, partial(study.culprit, self.op, self.runner, trial.law))
        return found.to_json() if found else None

    def scatters(self, trial: Trial) -> bool | None:
        return self._studied(trial, partial(study.scatters, self.op, self.runner))

    def variation(self, trial: Trial, rounds: int, seconds: float) -> Variation | None:
        return self._studied(
            trial, lambda case: variation.measure(self.op, self.runner, case, rounds, seconds)
        )

    def digest(self, case: Recipe) -> str:
        return _digest(self.op, self._case(case))

    def open_saved(self, saved: SavedCase) -> str:
        """Validate a saved case without any kernel. If it has a digest, give the present one."""
        op = registry.unbound(saved.op)
        *_, case = map(op.parse, (*saved.trial.before, saved.trial.case))
        return _digest(op, case) if saved.digest else ""

    def _studied(self, trial: Trial, calls: Callable[[Case], T | None]) -> T | None:
        """Further calls run as the trial's did. None if memory runs out."""
        case = self._case(trial.case)
        with autotune.choosing(trial.autotune, 0), self.runner.exclusive(case), torch.no_grad():
            return _if_it_fits(lambda: calls(case))

    @property
    def _small(self) -> Sequence[Size]:
        return kin.SMALL_IF_INTERPRETED if self.interpreted_launches else kin.SMALL

    def _case(self, recipe: Recipe) -> Case:
        return self.op.parse(recipe)

    def _recipe(self, case: Case, origin: Recipe) -> Recipe | None:
        """A neighbour of the case `origin`, if the kernel takes it."""
        return case.to_json() if takes(self.op, case) else None

    def _neighbours(self, case: Recipe) -> Iterator[tuple[Move, Case]]:
        return neighbours.simpler(self.op, self._case(case))


def _option(op: Op, axis: str) -> str | None:
    """The keyword of `oracle.kernel` that lists the values of an axis."""
    own, name = op.kernel.definition.keywords if op.kernel.definition else (), axis.rstrip("_")
    return name if name in own and axis not in OPTIONS else OPTIONS.get(axis)


def _if_it_fits(work: Callable[[], T]) -> T | None:
    """None if memory runs out."""
    try:
        return work()
    except Exception as error:
        if out_of_memory(error):
            return None
        raise


def _digest(op: Op, case: Case) -> str:
    return _if_it_fits(lambda: digest(op.build(case))) or ""
