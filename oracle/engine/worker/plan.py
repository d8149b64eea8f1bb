"""Which case comes at each index of a search. It depends on the seed, the index and the kernel."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from random import Random

from oracle.core import far
from oracle.core.aim import FIRST_VARIATION, Aim, OutOfReach
from oracle.core.case import Case
from oracle.core.laws import ONLY_COMPILED, laws_of
from oracle.core.layout_laws import twins
from oracle.core.op import SWITCH, Config, Law, Op
from oracle.core.results import MATCHES, OTHER_DTYPE, OTHER_LAYOUT, REPEATED
from oracle.core.sizes import Size
from oracle.engine.settings import EFFORTS, INTERPRETED_SHARE, JAX_SHARE
from oracle.engine.worker import aims, pairwise, reading
from oracle.engine.worker.aims import Target
from oracle.engine.worker.pairwise import Axes, pinned_config, random_config
from oracle.runtimes.compiled import WHOLE_LAW

BOUNDARY_CASES = 16
LARGE_EVERY = 24
_CASES_TO_COMPILE = 8  # of each configuration, where nothing can be run
_CONFIGURATIONS_PER_WHOLE = 8  # of those that a GPU compiles, for each one compiled without it
_DRAWS = 12  # for a case that must have views
_AIMED_ATTEMPTS = 3  # after so many refusals, it may be the aim that the kernel refuses
# A large case has the lightest of so many configurations. The lighter, the larger it can be.
_RIVALS = (30, 30, 4, 10, 2, 3)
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
    """Boundary cases first, then aimed and random ones, small before large. See docs/search.md.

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
        self.marks = aims.marks(
            reading.read(op.kernel.function).constants, SIZES[self.pace][LARGE][0]
        )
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
        if index < BOUNDARY_CASES or self.compiled_only or index in self.far:
            return self.first_law
        grade, extreme = self._grade(index)
        # A race needs a size that fills the card, or switches to another kernel.
        racy = extreme and (grade < LARGE or self.pace == "accelerator")
        if racy and Random(f"law {self.seed} {index}").random() < 0.3:
            return REPEATED
        return MATCHES if grade >= LARGE else self._law_in_turn(index)

    @functools.cached_property
    def weights(self) -> dict[str, int]:
        """The laws that are drawn. Some ops have no argument that can be a view."""
        drawn = {law.name: law.weight for law in self.laws.values() if law.weight}
        if OTHER_LAYOUT in drawn and not any(self.case(x).views for x in range(BOUNDARY_CASES)):
            del drawn[OTHER_LAYOUT]
        return drawn

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        """Later attempts stand in for a case that was refused. A goal pins its size or feature.

        Those from `FIRST_VARIATION` on are cases like the first, and half have its configuration.
        """
        if goal:
            rng = Random(f"case {self.seed} {index} {attempt} {goal}")
            pins = {axis: [value] for axis, value in self.required[goal].items()}
            return self._drawn(rng, pinned_config(rng, self.op, pins), self._size(BOUNDARY_CASES))
        rng, varied = self._rng(index, attempt), attempt >= FIRST_VARIATION
        if index in self.far and (varied or attempt < _AIMED_ATTEMPTS):
            configs = [self._config(rng, index, attempt) for _ in range(8)]
            return far.draw(self.op, rng, configs, self._size(index), self.far[index])
        if varied and attempt % 2 == 0:
            config = self._config(self._rng(index), index, 0)
        else:
            config = self._config(rng, index, attempt)
        target = self._target(index) if varied or attempt < _AIMED_ATTEMPTS else None
        if target and (aimed := self._aimed(rng, config, target)):
            return aimed
        cases = (self._drawn(rng, config, self._size(index)) for _ in range(_DRAWS))
        wants_views = index >= BOUNDARY_CASES and self.law(index) == OTHER_LAYOUT
        viewed = (each for each in cases if not wants_views or (each.views and not each.huge))
        return next(viewed, None) or self._drawn(rng, config, self._size(index))

    def variations(self, index: int) -> int:
        """How many cases like the one at an index a rare path is worth."""
        target = self._target(index)
        grade = (
            LARGE
            if target and target.count > SIZES[self.pace][MEDIUM][0]
            else self._grade(index)[0]
        )
        return (8, 8, 6, 2, 0)[grade]

    @functools.cached_property
    def compiled_whole(self) -> set[int]:
        """The few indices at which interpreted Triton kernels go through the whole compiler.

        Each has the most values that the others lack and, of those, the heaviest configuration.
        """
        if self.pace != "interpreted" or self.op.options.framework != "torch":
            return set()
        configs = {
            index: self._config(self._rng(index), index, 0)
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
        return sizes | features | {goal: {} for goal in self.op.weight_dtypes.goals}

    def goals(self) -> list[str]:
        """All that the report accounts for: the required, the default sizes, and the op's goals."""
        axes = {axis: values for axis, values in self.op.axes().items() if axis in self.op.sized()}
        sizes = [tag(axis, value) for axis, values in axes.items() for value in values]
        return list(dict.fromkeys([*self.required, *sizes, *self.op.goals, *far.goals(self.op)]))

    def reached(self, case: Case) -> set[str]:
        sizes = {tag(axis, value) for axis, value in self.op.config(case).items()}
        sizes |= self.op.weight_dtypes.reached(case) | far.reached(self.op, case)
        return sizes | self.op.reached(case) | {each.name for each in self.op.conditions(case)}

    def _rng(self, index: int, attempt: int = 0) -> Aim:
        rng = Aim(f"case {self.seed if index >= BOUNDARY_CASES else 'any'} {index} {attempt} None")
        rng.tiles = self.marks if index >= BOUNDARY_CASES and index % 2 else ()
        return rng

    def _drawn(self, rng: Random, config: Config, size: Size) -> Case:
        return self.op.draw(rng, config, size)

    def _aimed(self, rng: Aim, config: Config, target: Target) -> Case | None:
        """The case with the smallest allowance that reaches the target, if any does."""
        count = target.count_in(rng, config)
        if target.axis in config and target.axis not in self.op.extremes:
            size = Size(*SIZES[self.pace][SMALL], interpreted=self.pace == "interpreted")
            return self._drawn(rng, {**config, target.axis: count}, size)
        dearest = MEDIUM if count <= aims.TILE else SMALL
        if target.cell is None:
            dearest = LARGE if count > 2 * aims.TILE and not target.scaled else MEDIUM
        for grade in (*range(SMALL, dearest + 1), dearest, dearest) if count > 0 else ():
            tokens, work = SIZES[self.pace][grade]
            tokens = min(tokens, 2**16) if count <= 2**16 else tokens  # or an op would aim past it
            size = Size(tokens, work, target.axis, self.pace == "interpreted")
            rng.count, rng.beside = count, target.beside
            with contextlib.suppress(OutOfReach):
                return self._drawn(rng, config, size)
        rng.count, rng.beside = None, ()
        return None

    def _law_in_turn(self, index: int) -> str:
        """Each law gets its share of any stretch of the plan."""
        ends = list(itertools.accumulate(self.weights.values()))
        return list(self.weights)[bisect(ends, ends[-1] * aims.spread(self._phase, index))]

    @functools.cached_property
    def _phase(self) -> float:
        return Random(f"laws {self.seed}").random()

    def _target(self, index: int) -> Target | None:
        return None if index < self._warm_up or self.compiled_only else self._targets.get(index)

    @functools.cached_property
    def _targets(self) -> dict[int, Target]:
        """Bands take the place of small cases, and thresholds of medium ones."""
        plain = [x for x in range(self._warm_up, self.total) if self.law(x) == MATCHES]
        grades = {index: self._grade(index) for index in plain}
        small = [x for x, (grade, extreme) in grades.items() if grade <= SMALL and not extreme]
        medium = [x for x, (grade, _) in grades.items() if grade == MEDIUM]
        rng, axes = Random(f"bands {self.seed}"), aims.lanes(self.op.extremes)
        count = len(self._cells)
        packs = 1 + (self.pace != "interpreted" and count <= self.effort.configurations)
        bands = [aims.bands(rng, axes, cell, self.marks, packs) for cell in range(count)]
        first = min(2 * count * len(axes[:2]), len(small))  # until each cell has had its turns
        thresholds = aims.thresholds(axes, aims.open_axes(self.op), self.marks)
        found = dict(zip(medium[::2], thresholds, strict=False))
        for turn, index in enumerate(small[:first] + small[first::2]):
            found[index] = next(
                bands[(index // self.block if self.pace == "accelerator" else turn) % count]
            )
        return found

    @functools.cached_property
    def _cells(self) -> list[Axes]:
        """The choices that each cell fixes. On an accelerator those are all that there are."""
        if self.pace == "accelerator":
            return [{x: [y] for x, y in config.items()} for config in self._compiled]
        most = self.effort.configurations * (1 if self.pace == "interpreted" else 2)
        return pairwise.cells(Random(f"cells {self.seed}"), self.op)[:most]

    @functools.cached_property
    def _large(self) -> dict[int, tuple[int, str, int]]:
        """By index: each large case's grade, its extreme axis, and how many such came before."""
        indices = range(self._warm_up + LARGE_EVERY // 2, self.total, LARGE_EVERY)
        giants = math.ceil(self.effort.giants * self.total / self.effort.cases)
        step = max(len(indices) // max(giants, 1), 1)
        chosen, found, turns = indices[step // 2 :: step][:giants], {}, Counter[object]()
        for grade, among in (LARGE, [x for x in indices if x not in chosen]), (GIANT, chosen):
            for index, extreme in zip(among, itertools.cycle(self.op.extremes)):
                found[index] = grade, extreme, turns[grade, extreme]
                turns[grade, extreme] += 1
        return found

    @functools.cached_property
    def far(self) -> dict[int, int]:
        """The large cases that give way to one past element 2^31, each with its turn."""
        wanted = far.applies(self.op) and not self.compiled_only
        large = sorted(x for x, (grade, *_) in self._large.items() if wanted and grade == LARGE)
        every = 4 if self.pace == "accelerator" else 5
        return {index: turn for turn, index in enumerate(large[1::every])}

    @functools.cached_property
    def _features(self) -> list[Axes]:
        """For the large cases, which are too few to cover pairs of features by chance."""
        axes = [x for x, y in self.op.axes().items() if y is SWITCH or x == "dtype"]
        configs = pairwise.pairwise(Random(f"features {self.seed}"), self.op, 7, axes=axes)
        return [{axis: [config[axis]] for axis in axes} for config in configs]

    @property
    def _warm_up(self) -> int:
        return max(BOUNDARY_CASES, round(self.total * _WARM_UP))

    def _grade(self, index: int) -> tuple[int, str | None]:
        """The size of a case. The op may have smaller ones, too, spend it all on one axis."""
        if self.compiled_only:
            return (TINY, SMALL, SMALL, MEDIUM)[index % 4], None
        if index in self._large:
            return self._large[index][:2]
        rng = Random(f"size {self.seed} {index}")
        if index < self._warm_up or self._law_in_turn(index) in (OTHER_LAYOUT, OTHER_DTYPE):
            return rng.choice((TINY, SMALL)), None
        grade = rng.choices((TINY, SMALL, MEDIUM), (4, 11, 5))[0]
        stretched = self.op.stretches and rng.random() < (0, 0.2, 0.6)[grade]
        return grade, rng.choice(self.op.extremes) if stretched else None

    def _size(self, index: int) -> Size:
        grade, extreme = self._grade(index)
        edge = index if index < BOUNDARY_CASES else None
        tokens, work = SIZES[self.pace][grade]
        # A light configuration gets far for little work.
        tokens *= 4 if grade == MEDIUM and extreme and index % 3 == 0 else 1
        return Size(tokens, work, extreme, self.pace == "interpreted", edge)

    def _config(self, rng: Random, index: int, attempt: int) -> Config:
        """The lightest of several rivals, or else the one with the most dtypes that have twins."""
        grade, rivals = self._grade(index)[0], self._rivals(rng, index)
        supported = self._supported if attempt else []
        twinned = index >= BOUNDARY_CASES and self.law(index) == OTHER_DTYPE
        if self.pace == "accelerator":
            configs = known = self._known(supported)
            target = self._target(index)
            if grade >= LARGE or (target and target.cell is None and target.count > 512):
                configs = rng.choices(known, k=rivals)
            elif not twinned:
                return known[(index // self.block + 7 * attempt) % len(known)]
        elif supported and (attempt >= _AIMED_ATTEMPTS or not self._target(index)):
            configs = rng.choices(supported, k=8 if twinned else rivals)
        else:
            pins = self._pins(index)
            configs = [pinned_config(rng, self.op, pins) for _ in range(8 if twinned else rivals)]
        if twinned:  # on an accelerator it is the same each time, so few twins are compiled
            return max(configs, key=lambda config: len(twins(self.op, config)))
        return min(configs, key=self.op.cost)

    def _rivals(self, rng: Random, index: int) -> int:
        """Large cases, and interpreted ones, need light configurations."""
        (grade, extreme), target = self._grade(index), self._target(index)
        if index < BOUNDARY_CASES:
            return 8
        if target:
            return 10 if target.count > 512 else 4 if target.beside else 2
        if grade >= LARGE:
            turn = self._large[index][2] if index in self._large else index
            rivals = 100 if grade == GIANT else _RIVALS[turn % len(_RIVALS)]
        else:
            rivals = rng.choice((1, 2, 4)) if extreme else 1
        return rivals * (rng.choice((1, 2, 3)) if self.pace == "interpreted" else 1)

    def _pins(self, index: int) -> Axes:
        if index in self._large:
            grade, _, turn = self._large[index]
            return self._features[(turn + (grade == GIANT)) % len(self._features)]
        target = self._target(index)
        return {} if not target or target.cell is None else self._cells[target.cell]

    def _known(self, supported: list[Config]) -> list[Config]:
        """Compile nothing more for a kernel with `supports`, unless it takes few of the planned."""
        if not supported:
            return self._compiled
        known = [config for config in self._compiled if config in supported]
        return known if 2 * len(known) > len(self._compiled) else supported[: len(self._compiled)]

    @functools.cached_property
    def _compiled(self) -> list[Config]:
        rng = Random(f"configurations {self.seed}")
        return pairwise.to_compile(rng, self.op, self.effort.configurations)

    @functools.cached_property
    def _supported(self) -> list[Config]:
        """Configurations that `supports` has taken, since it may take very few."""
        found: list[Config] = []
        rng, size = Random(f"supported {self.seed}"), Size(*SIZES["cpu"][TINY])
        planned = self._compiled if self.pace == "accelerator" else []
        others = (random_config(rng, self.op) for _ in range(5000))
        for config in itertools.chain(planned, others) if self.op.options.supports else ():
            if not self.op.refusal(self.op.draw(rng, config, size)):
                found.append(config)
                if len(found) == 400:
                    break
        return found


# Takes the arguments of `Plan`. The plan that it gives may have another op.
Planner = Callable[[Op, str, int, bool, bool], Plan]


def tag(axis: str, value: object) -> str:
    return f"{axis}={value}"
