"""Which case comes at each index of a search. It depends on the seed, the index and the kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from random import Random

from oracle.core import far
from oracle.core.aim import FIRST_VARIATION, Aim, OutOfReach
from oracle.core.case import Case
from oracle.core.op import SWITCH, Config, Op
from oracle.core.results import OTHER_LAYOUT
from oracle.core.sizes import Size
from oracle.engine.worker import aims
from oracle.engine.worker.aims import Wish
from oracle.engine.worker.choosing import AIMED_ATTEMPTS, Choosing
from oracle.engine.worker.pairwise import pinned_config
from oracle.engine.worker.schedule import (
    BOUNDARY_CASES,
    LARGE,
    MEDIUM,
    SIZES,
    SMALL,
)

_DRAWS = 12  # for a case that must have views


class Plan(Choosing):
    """The cases of a schedule, and the goals that they must reach."""

    def __init__(
        self, op: Op, effort: str, seed: int, interpreted: bool, compiled_only: bool = False
    ) -> None:
        super().__init__(op, effort, seed, interpreted, compiled_only)
        self._later: tuple[int, Plan] = 0, self
        self._like = functools.partial(
            type(self), op, effort, interpreted=interpreted, compiled_only=compiled_only
        )

    def locate(self, index: int) -> tuple[Plan, int]:
        """Past its end the plan starts again and again, each time under another seed."""
        lap, index = divmod(index, self.total)
        if lap != self._later[0]:
            seed = Random(f"lap {self.seed} {lap}").getrandbits(63)
            self._later = lap, self._like(seed) if lap else self
        return self._later[1], index

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        """Later attempts stand in for a case that was refused. A goal pins its size or feature.

        Those from `FIRST_VARIATION` on are cases like the first, and half have its configuration.
        """
        if goal:
            rng = Random(f"case {self.seed} {index} {attempt} {goal}")
            pins = {axis: [value] for axis, value in self.required.get(goal, {}).items()}
            return self.op.draw(rng, pinned_config(rng, self.op, pins), self._size(BOUNDARY_CASES))
        rng, varied = self._rng(index, attempt), attempt >= FIRST_VARIATION
        if index in self.far and (varied or attempt < AIMED_ATTEMPTS):
            return far.draw(self.op, rng, self._several(rng), self._size(index), self.far[index])
        if varied and attempt % 2 == 0:
            config = self._config(self._rng(index), index, 0)
        else:
            config = self._config(rng, index, attempt)
        wish = self._wish(index) if varied or attempt < AIMED_ATTEMPTS else None
        if wish and (aimed := self._aimed(rng, config, wish)):
            return aimed
        cases = (self.op.draw(rng, config, self._size(index)) for _ in range(_DRAWS))
        wants_views = index >= BOUNDARY_CASES and self.law(index) == OTHER_LAYOUT
        viewed = (each for each in cases if not wants_views or (each.views and not each.huge))
        return next(viewed, None) or self.op.draw(rng, config, self._size(index))

    @functools.cached_property
    def required(self) -> dict[str, Config]:
        """What a pass must have judged: each declared size and each named feature, and its pin."""
        axes = self.op.axes()
        sizes: dict[str, Config] = {
            tag(axis, value): {axis: value}
            for axis, values in self.op.declared().items()
            for value in values
        }
        features: dict[str, Config] = {
            name: {name: True} if axes.get(name) is SWITCH else {}
            for name in self.op.named_features()
        }
        return sizes | features | {goal: {} for goal in self.op.weight_dtypes.goals}

    def promised(self) -> dict[str, str]:
        """A pass must have put each promise to the test: these goals, and the law for each."""
        laws = (law for law in self.laws.values() if law.trait in self.op.options.promises)
        return {trial_of(law.trait): law.name for law in laws if law.trait}

    def untested(self) -> list[str]:
        """The op's, and the promises that no law can test here. Alignment needs no law."""
        tested = {"alignment_safe", *(law.trait for law in self.laws.values())}
        return self.op.untested() + [x for x in self.op.options.promises if x not in tested]

    def goals(self) -> list[str]:
        """All that the report accounts for: the required, the default sizes, and the op's goals."""
        axes = {axis: values for axis, values in self.op.axes().items() if axis in self.op.sized()}
        sizes = [tag(axis, value) for axis, values in axes.items() for value in values]
        return list(dict.fromkeys([*self.required, *sizes, *self.op.goals, *far.goals(self.op)]))

    def reached(self, case: Case) -> set[str]:
        sizes = {tag(axis, value) for axis, value in self.op.config(case).items()}
        sizes |= self.op.weight_dtypes.reached(case) | far.reached(self.op, case)
        return sizes | self.op.reached(case) | {each.name for each in self.op.conditions(case)}

    def _has_views(self) -> bool:
        return any(self.case(index).views for index in range(BOUNDARY_CASES))

    def _aimed(self, rng: Aim, config: Config, wish: Wish) -> Case | None:
        """The case with the smallest allowance that grants the wish, if any does."""
        count = wish.count_in(rng, config)
        if wish.axis in config and wish.axis not in self.op.extremes:
            size = Size(*SIZES[self.pace][SMALL], interpreted=self.pace == "interpreted")
            return self.op.draw(rng, {**config, wish.axis: count}, size)
        dearest = MEDIUM if count <= aims.TILE else SMALL
        if wish.cell is None:
            dearest = LARGE if count > 2 * aims.TILE and not wish.scaled else MEDIUM
        for grade in (*range(SMALL, dearest + 1), dearest, dearest) if count > 0 else ():
            tokens, work = SIZES[self.pace][grade]
            tokens = min(tokens, 2**16) if count <= 2**16 else tokens  # or an op would aim past it
            size = Size(tokens, work, wish.axis, self.pace == "interpreted")
            rng.count, rng.beside = count, wish.beside
            with contextlib.suppress(OutOfReach):
                return self.op.draw(rng, config, size)
        rng.count, rng.beside = None, ()
        return None


# Takes the arguments of `Plan`. The plan that it gives may have another op.
Planner = Callable[[Op, str, int, bool, bool], Plan]


def tag(axis: str, value: object) -> str:
    return f"{axis}={value}"


def trial_of(trait: str) -> str:
    return f"a test of the promise {trait}"
