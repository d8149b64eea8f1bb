"""Which configuration each index of a search has."""

from __future__ import annotations

import functools
import itertools
from random import Random

from oracle.core.aim import Aim
from oracle.core.layout_laws import twins
from oracle.core.op import SWITCH, Config
from oracle.core.results import MATCHES, OTHER_DTYPE
from oracle.core.sizes import Size
from oracle.engine.worker import pairwise
from oracle.engine.worker.pairwise import Axes, pinned_config, random_config
from oracle.engine.worker.schedule import (
    BOUNDARY_CASES,
    GIANT,
    LARGE,
    SIZES,
    TINY,
    Schedule,
)

AIMED_ATTEMPTS = 3  # after so many refusals, it may be the aim that the kernel refuses
_CONFIGURATIONS_PER_WHOLE = 8  # of those that a GPU compiles, for each one compiled without it
# A large case has the lightest of so many configurations. The lighter, the larger it can be.
_RIVALS = (30, 30, 4, 10, 2, 3)
_LONG = 512  # a count past this needs a light configuration


class Choosing(Schedule):
    """A schedule with its configurations. `Plan` adds the cases."""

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
        values = {index: set(x.items()) for index, x in configs.items()}
        weights = {index: self.op.cost(config) for index, config in configs.items()}
        chosen: set[int] = set()
        while values and len(chosen) < self.effort.configurations // _CONFIGURATIONS_PER_WHOLE:
            best = max(values, key=lambda index: (len(values[index]), weights[index]))
            chosen.add(best)
            values = {index: new for index, each in values.items() if (new := each - values[best])}
        return chosen

    def _rng(self, index: int, attempt: int = 0) -> Aim:
        rng = Aim(f"case {self.seed if index >= BOUNDARY_CASES else 'any'} {index} {attempt} None")
        rng.tiles = self.marks if index >= BOUNDARY_CASES and index % 2 else ()
        return rng

    def _config(self, rng: Random, index: int, attempt: int) -> Config:
        """The lightest of several rivals, or else the one with the most dtypes that have twins."""
        grade, rivals = self._grade(index)[0], self._rivals(rng, index)
        supported = self._supported if attempt else []
        twinned = index >= BOUNDARY_CASES and self.law(index) == OTHER_DTYPE
        if self.pace == "accelerator":
            configs = known = self._known(supported)
            wish = self._wish(index)
            if grade >= LARGE or (wish and wish.cell is None and wish.count > _LONG):
                configs = rng.choices(known, k=rivals)
            elif not twinned:
                return known[(index // self.block + 7 * attempt) % len(known)]
        elif supported and (attempt >= AIMED_ATTEMPTS or not self._wish(index)):
            configs = rng.choices(supported, k=8 if twinned else rivals)
        else:
            pins = self._pins(index)
            configs = [pinned_config(rng, self.op, pins) for _ in range(8 if twinned else rivals)]
        if twinned:  # on an accelerator it is the same each time, so few twins are compiled
            return max(configs, key=lambda config: len(twins(self.op, config)))
        return min(configs, key=self.op.cost)

    def _several(self, rng: Random) -> list[Config]:
        """For a case that picks its own configuration."""
        if self.pace == "accelerator":
            return self._known(self._supported)
        supported = rng.choices(self._supported, k=30) if self._supported else []
        return supported or [random_config(rng, self.op) for _ in range(30)]

    def _rivals(self, rng: Random, index: int) -> int:
        """Large cases, and interpreted ones, need light configurations."""
        (grade, extreme), wish = self._grade(index), self._wish(index)
        if index < BOUNDARY_CASES:
            return 8
        if wish:
            return 10 if wish.count > _LONG else 4 if wish.beside else 2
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
        wish = self._wish(index)
        return {} if not wish or wish.cell is None else self._cells[wish.cell]

    @functools.cached_property
    def _features(self) -> list[Axes]:
        """For the large cases, which are too few to cover pairs of features by chance."""
        axes = [x for x, y in self.op.axes().items() if y is SWITCH or x == "dtype"]
        configs = pairwise.pairwise(Random(f"features {self.seed}"), self.op, 7, axes=axes)
        return [{axis: [config[axis]] for axis in axes} for config in configs]

    def _known(self, supported: list[Config]) -> list[Config]:
        """Compile nothing more for a kernel with `supports`, unless it takes few of the planned."""
        if not supported:
            return self._compiled
        known = [config for config in self._compiled if config in supported]
        return known if 2 * len(known) > len(self._compiled) else supported[: len(self._compiled)]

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
