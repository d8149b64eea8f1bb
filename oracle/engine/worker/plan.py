"""Which case comes at each index of a search. It depends on the seed and the index alone."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from random import Random

from oracle.core.case import Case
from oracle.core.laws import ONLY_COMPILED, laws_of
from oracle.core.op import SWITCH, Config, Law, Op
from oracle.core.results import MATCHES, REPEATED
from oracle.core.sizes import Size
from oracle.declare import UsageError
from oracle.engine.settings import EFFORTS, INTERPRETED_SHARE, JAX_SHARE
from oracle.engine.worker.pairwise import pairwise, random_config
from oracle.runtimes.compiled import WHOLE_LAW

BOUNDARY_CASES = 16
LARGE_EVERY = 24
_CASES_TO_COMPILE = 8  # of each configuration, where nothing can be run
_CONFIGURATIONS_PER_WHOLE = 8  # of those that a GPU compiles, for each one compiled without it
_WARM_UP = 0.06  # of the cases are tiny or small, before any other

# The longest sequence, and the work, of a tiny, small, medium, large and giant case.
SIZES = {
    "interpreted": [(20, 40), (140, 140), (1100, 400), (9000, 1400), (34_000, 4000)],
    "cpu": [
        (24, 2**18),
        (300, 2**20),
        (4400, 3 * 2**20),
        (67_000, 3 * 2**22),
        (133_000, 10 * 2**24),
    ],
    "accelerator": [(24, 2**19), (600, 2**21), (4400, 2**23), (133_000, 2**26), (266_000, 2**29)],
}
TINY, SMALL, MEDIUM, LARGE, GIANT = range(5)


class Plan:
    """Boundary cases first, then random ones, small before large.

    On an accelerator the cases of a block share a configuration, so that it is compiled once.
    """

    def __init__(
        self, op: Op, effort: str, seed: int, interpreted: bool, compiled_only: bool = False
    ) -> None:
        self.op = op
        self.seed = seed
        self.effort = EFFORTS[effort]
        self.pace = "interpreted" if interpreted else "cpu" if op.device == "cpu" else "accelerator"
        share = INTERPRETED_SHARE if interpreted else 1
        share *= JAX_SHARE if op.options.framework == "jax" else 1
        self.total = round(self.effort.cases * share)
        self.block = {"interpreted": 1, "cpu": 8, "accelerator": 16}[self.pace]
        self.laws = laws_of(op)
        self.laws[WHOLE_LAW] = Law(WHOLE_LAW, self.laws[MATCHES].check, 0)
        if compiled_only:
            self.pace, self.block, self.laws = "accelerator", _CASES_TO_COMPILE, ONLY_COMPILED
            self.total = self.block * len(self._compiled)
        self.compiled_only = compiled_only
        self.first_law = next(iter(self.laws))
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

    def law(self, index: int) -> str:
        rng = Random(f"law {self.seed} {index}")
        if index < BOUNDARY_CASES or self.compiled_only:
            return self.first_law
        grade, extreme = self._grade(index)
        # A race needs a size that fills the card, or switches to another kernel.
        if extreme and (grade < LARGE or self.pace == "accelerator") and rng.random() < 0.3:
            return REPEATED
        if grade >= LARGE:
            return MATCHES
        return rng.choices(list(self.laws), [law.weight for law in self.laws.values()])[0]

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        """Later attempts stand in for a case that was refused. A goal pins its size or feature."""
        seed = self.seed if index >= BOUNDARY_CASES else "any"
        rng = Random(f"case {seed} {index} {attempt} {goal}")
        config = self._pinned(rng, goal) if goal else self._config(rng, index, attempt)
        size = self._size(BOUNDARY_CASES if goal else index)
        return self.op.drop_waived(self.op.generate(rng, config, size))

    @functools.cached_property
    def compiled_whole(self) -> set[int]:
        """The few indices at which interpreted Triton kernels go through the whole compiler.

        Each has the most values that the others lack and, of those, the heaviest configuration.
        """
        if self.pace != "interpreted" or self.op.options.framework != "torch":
            return set()
        configs = {
            index: self._config(Random(f"case {self.seed} {index} 0 None"), index, 0)
            for index in range(BOUNDARY_CASES, min(self.total, 400))
            if self.law(index) == MATCHES
        }
        values = {index: set(itertools.starmap(tag, x.items())) for index, x in configs.items()}
        weights = {index: self.op.cost(config) for index, config in configs.items()}
        chosen: set[int] = set()
        while values and len(chosen) < self.effort.configurations // _CONFIGURATIONS_PER_WHOLE:
            best = max(values, key=lambda index: (len(values[index]), weights[index]))
            chosen.add(best)
            values = {index: new for index, each in values.items() if (new := each - values[best])}
        return chosen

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
        return sizes | features

    def goals(self) -> list[str]:
        """All that the report accounts for: the required, the default sizes, and the op's goals."""
        axes = {axis: values for axis, values in self.op.axes().items() if axis in self.op.sized()}
        sizes = [tag(axis, value) for axis, values in axes.items() for value in values]
        return list(dict.fromkeys([*self.required, *sizes, *self.op.goals]))

    def reached(self, case: Case) -> set[str]:
        sizes = {tag(axis, value) for axis, value in self.op.config(case).items()}
        return sizes | self.op.reached(case) | {each.name for each in self.op.conditions(case)}

    @functools.cached_property
    def _large(self) -> dict[int, tuple[int, str]]:
        """The grade and the extreme axis of each large case, by index. Giants come late."""
        indices = range(self._warm_up + LARGE_EVERY // 2, self.total, LARGE_EVERY)
        giants = math.ceil(self.effort.giants * self.total / self.effort.cases)
        late = indices[len(indices) // 2 :]
        chosen = late[:: max(len(late) // giants, 1)][:giants] if giants else []
        return {
            index: (grade, extreme)
            for grade, among in ((LARGE, indices), (GIANT, chosen))
            for index, extreme in zip(among, itertools.cycle(self.op.extremes))
        }

    @property
    def _warm_up(self) -> int:
        return max(BOUNDARY_CASES, round(self.total * _WARM_UP))

    def _grade(self, index: int) -> tuple[int, str | None]:
        """The size of a case. The op may have smaller ones, too, spend it all on one axis."""
        if self.compiled_only:
            return (TINY, SMALL, SMALL, MEDIUM)[index % 4], None
        if index in self._large:
            return self._large[index]
        rng = Random(f"size {self.seed} {index}")
        if index < self._warm_up:
            return rng.choice((TINY, SMALL)), None
        grade = rng.choices((TINY, SMALL, MEDIUM), (4, 11, 5))[0]
        stretched = self.op.stretches and rng.random() < (0, 0.2, 0.6)[grade]
        return grade, rng.choice(self.op.extremes) if stretched else None

    def _size(self, index: int) -> Size:
        grade, extreme = self._grade(index)
        edge = index if index < BOUNDARY_CASES else None
        return Size(*SIZES[self.pace][grade], extreme, self.pace == "interpreted", edge)

    def _config(self, rng: Random, index: int, attempt: int) -> Config:
        """Large cases, and interpreted ones, take the lightest of several configurations."""
        (grade, extreme), supported = self._grade(index), self._supported if attempt else []
        rivals = {LARGE: rng.choice((2, 3, 4, 10)), GIANT: 100}.get(grade, 1)
        rivals *= rng.choice((1, 2, 4)) if extreme and grade < LARGE else 1
        if self.pace == "accelerator":
            known = self._compiled
            if supported:  # compile nothing more, unless it takes few of those
                known = [config for config in known if config in supported]
                known = (
                    known
                    if 2 * len(known) > len(self._compiled)
                    else supported[: len(self._compiled)]
                )
            if grade < LARGE:
                return known[(index // self.block + 7 * attempt) % len(known)]
            return min(rng.choices(known, k=rivals), key=self.op.cost)
        if index < BOUNDARY_CASES:
            rivals = 8
        elif self.pace == "interpreted":
            rivals *= rng.choice((1, 2, 3))
        if supported:
            return min(rng.choices(supported, k=rivals), key=self.op.cost)
        return min((random_config(rng, self.op) for _ in range(rivals)), key=self.op.cost)

    def _pinned(self, rng: Random, goal: str) -> Config:
        pin = {axis: [value] for axis, value in self.required[goal].items()}
        with contextlib.suppress(UsageError):  # then the goal stays unmet, and the report says so
            return random_config(rng, self.op, {**self.op.axes(), **pin})
        return random_config(rng, self.op)

    @functools.cached_property
    def _compiled(self) -> list[Config]:
        return pairwise(Random(f"configurations {self.seed}"), self.op, self.effort.configurations)

    @functools.cached_property
    def _supported(self) -> list[Config]:
        """Configurations that `supports` has taken, since it may take very few."""
        found: list[Config] = []
        rng, size = Random(f"supported {self.seed}"), Size(*SIZES["cpu"][TINY])
        planned = self._compiled if self.pace == "accelerator" else []
        others = (random_config(rng, self.op) for _ in range(5000))
        for config in itertools.chain(planned, others) if self.op.options.supports else ():
            if not self.op.refusal(self.op.drop_waived(self.op.generate(rng, config, size))):
                found.append(config)
                if len(found) == 400:
                    break
        return found


# Takes the arguments of `Plan`. The plan that it gives may have another op.
Planner = Callable[[Op, str, int, bool, bool], Plan]


def tag(axis: str, value: object) -> str:
    return f"{axis}={value}"
