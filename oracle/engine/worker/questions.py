"""What a worker can tell of a case without calling the kernel."""

from __future__ import annotations

from typing import Any

from oracle.core import registry
from oracle.core.buffer import VIEWS
from oracle.core.case import Case, digest, tensors_in
from oracle.core.op import Op
from oracle.core.results import Recipe
from oracle.engine.worker import neighbours
from oracle.engine.worker.runner import out_of_memory

Json = Any
_SMALL_BYTES = 2**20


class Questions:
    """The requests of a `Service` that need only its op."""

    op: Op

    def conditions(self, case: Recipe) -> Json:
        """The case's features and hazards, each with the case without it, if that is taken."""
        return [
            vars(each) | {"without": self._recipe(each.without)}
            for each in self.op.conditions(self.op.parse(case))
        ]

    def strip(self, case: Recipe, unwanted: list[str]) -> Json:
        return neighbours.stripped(self.op, self.op.parse(case), set(unwanted)).to_json()

    def moves(self, case: Recipe) -> Json:
        """The names of the ways in which the case can shrink.

        Conditions go while the failure is still gross: a marginal one seems to need them all.
        """
        names = dict.fromkeys(name for name, _ in neighbours.simpler(self.op, self.op.parse(case)))
        first = ("sequences", "without", "plainer")
        return sorted(names, key=lambda name: [not name.startswith(each) for each in first])

    def simpler(self, case: Recipe, move: str) -> Json:
        found = neighbours.simpler(self.op, self.op.parse(case))
        recipes = (self._recipe(other) for name, other in found if name == move)
        return [recipe for recipe in recipes if recipe and recipe != case]

    def nearby(self, case: Recipe) -> Json:
        found = self.op.nearby(self.op.parse(case))
        return {phrase: recipe for phrase, other in found if (recipe := self._recipe(other))}

    def variants(self, case: Recipe, axis: str, declared: bool = False) -> Json:
        """The case with each value of an axis. One that the kernel has `declared` only if asked."""
        if not declared and axis in self.op.declared():
            return []
        found = neighbours.variants(self.op, self.op.parse(case), axis)
        return [[value, recipe] for value, other in found if (recipe := self._recipe(other))]

    def describe(self, case: Recipe) -> Json:
        parsed = self.op.parse(case)
        views = (f"{name} as {VIEWS[view]}" for name, view in parsed.views.items())
        return ", ".join([self.op.describe(parsed), *views])

    def is_small(self, case: Recipe) -> bool | None:
        """Whether no kernel has cause to run out of memory on it. None if it cannot be built."""
        parsed = self.op.parse(case)
        try:
            return not parsed.huge and _bytes(self.op.build(parsed)) <= _SMALL_BYTES
        except Exception as error:
            if out_of_memory(error):
                return None
            raise

    def digest(self, case: Recipe) -> str:
        return _digest(self.op, self.op.parse(case))

    def validate(self, op: str, case: Recipe, build: bool = False) -> str:
        """Check a saved case without any target, and with `build` give its digest."""
        unbound = registry.unbound(op)
        parsed = unbound.parse(case)
        return _digest(unbound, parsed) if build else ""

    def _recipe(self, case: Case) -> Recipe | None:
        return case.to_json() if neighbours.takes(self.op, case) else None


def _bytes(inputs: object) -> int:
    return sum(each.nbytes for each in tensors_in(inputs))


def _digest(op: Op, case: Case) -> str:
    """Empty if the inputs do not fit in memory."""
    try:
        return digest(op.build(case))
    except Exception as error:
        if out_of_memory(error):
            return ""
        raise
