"""What each index of a search is for: its law, its size, and the count that it is aimed at."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections import Counter
from random import Random

from oracle.core import far
from oracle.core.laws import ONLY_COMPILED, laws_of
from oracle.core.op import Config, Law, Op
from oracle.core.results import MATCHES, OTHER_DTYPE, OTHER_LAYOUT, REPEATED
from oracle.core.sizes import Size
from oracle.engine.settings import EFFORTS, INTERPRETED_SHARE, JAX_SHARE
from oracle.engine.worker import aims, pairwise, reading
from oracle.engine.worker.aims import Wish
from oracle.engine.worker.pairwise import Axes
from oracle.runtimes.compiled import WHOLE_LAW

BOUNDARY_CASES = 16
LARGE_EVERY = 24
_CASES_TO_COMPILE = 8  # of each configuration, where nothing can be run
_WARM_UP = 0.06  # of the cases are tiny or small, before any other
_VARIATIONS = (8, 8, 6, 2, 0)  # of a case of each size that takes a rare path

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


class Schedule(ABC):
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
        constants = reading.read(op.kernel.function).constants
        self.marks = aims.marks(constants, SIZES[self.pace][LARGE][0])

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
        if OTHER_LAYOUT in drawn and not self._has_views():
            del drawn[OTHER_LAYOUT]
        return drawn

    def variations(self, index: int) -> int:
        """How many cases like the one at an index a rare path is worth."""
        wish = self._wish(index)
        long = wish and wish.count > SIZES[self.pace][MEDIUM][0]
        return _VARIATIONS[LARGE if long else self._grade(index)[0]]

    @functools.cached_property
    def far(self) -> dict[int, int]:
        """The large cases that give way to one past element 2^31, each with its turn."""
        wanted = far.applies(self.op) and not self.compiled_only
        large = sorted(x for x, (grade, *_) in self._large.items() if wanted and grade == LARGE)
        every = 4 if self.pace == "accelerator" else 5
        return {index: turn for turn, index in enumerate(large[1::every])}

    @abstractmethod
    def _has_views(self) -> bool:
        """Whether any argument of the kernel is ever drawn as a view."""

    def _law_in_turn(self, index: int) -> str:
        """Each law gets its share of any stretch of the plan."""
        ends = list(itertools.accumulate(self.weights.values()))
        return list(self.weights)[bisect(ends, ends[-1] * aims.spread(self._phase, index))]

    @functools.cached_property
    def _phase(self) -> float:
        return Random(f"laws {self.seed}").random()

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
        if index < self._warm_up:
            return rng.choice((TINY, SMALL)), None
        if self._law_in_turn(index) in (OTHER_LAYOUT, OTHER_DTYPE):  # they make several calls
            return rng.choices((TINY, SMALL, MEDIUM), (2, 3, 1))[0], None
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

    def _wish(self, index: int) -> Wish | None:
        return None if index < self._warm_up or self.compiled_only else self._wishes.get(index)

    @functools.cached_property
    def _wishes(self) -> dict[int, Wish]:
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
            cell = index // self.block if self.pace == "accelerator" else turn
            found[index] = next(bands[cell % count])
        return found

    @functools.cached_property
    def _cells(self) -> list[Axes]:
        """The choices that each cell fixes. On an accelerator those are all that there are."""
        if self.pace == "accelerator":
            return [{x: [y] for x, y in config.items()} for config in self._compiled]
        most = self.effort.configurations * (1 if self.pace == "interpreted" else 2)
        return pairwise.cells(Random(f"cells {self.seed}"), self.op)[:most]

    @functools.cached_property
    def _compiled(self) -> list[Config]:
        rng = Random(f"configurations {self.seed}")
        size = Size(*SIZES["cpu"][TINY])

        def taken(config: Config) -> bool:
            return not (
                self.op.options.supports and self.op.refusal(self.op.draw(rng, config, size))
            )

        return pairwise.to_compile(rng, self.op, self.effort.configurations, taken)
