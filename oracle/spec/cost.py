"""What a case of a defined op costs, from the steps that its reference takes at small sizes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from oracle.spec.shapes import Sizes

Steps = Sequence[float]  # the elements that each step makes
_STEP_OVERHEAD = 1500  # dispatching one step takes as long as making so many elements


class Cost:
    """Each step's size is a product of powers of the axes, and so is the number of steps.

    So an axis along which the reference is quadratic, or loops in Python, is kept shorter.
    """

    def __init__(
        self, base: Sizes, steps: Steps, others: Mapping[str, tuple[Sizes, Steps]]
    ) -> None:
        """`others` has the steps at `base` with one axis changed, by the name of that axis."""
        self._base, self._count = base, len(steps)
        powers: list[dict[str, float]] = [{} for _ in steps]
        self._loops: dict[str, float] = {}
        for name, (sizes, changed) in others.items():
            growth = math.log(sizes[name] / base[name])
            if len(changed) != len(steps):
                self._loops[name] = math.ceil(math.log(len(changed) / len(steps)) / growth - 0.05)
                continue
            for power, before, after in zip(powers, steps, changed, strict=True):
                power[name] = math.ceil(math.log(after / before) / growth - 0.05) if before else 0
        self._terms: defaultdict[tuple[tuple[str, float], ...], float] = defaultdict(float)
        for power, size in zip(powers, steps, strict=True):
            self._terms[tuple((name, n) for name, n in power.items() if n > 0)] += size

    def __call__(self, sizes: Sizes) -> float:
        """The elements made, with those that the steps of a loop stand for."""

        def growth(powers: Sequence[tuple[str, float]]) -> float:
            return math.prod((sizes[name] / self._base[name]) ** n for name, n in powers)

        turns = growth([(name, n) for name, n in self._loops.items() if n > 0])
        elements = sum(size * growth(powers) for powers, size in self._terms.items())
        return max(turns, 1) * elements + max(turns - 1, 0) * self._count * _STEP_OVERHEAD


def largest(most: int, affordable: Callable[[int], bool]) -> int:
    """The greatest affordable size up to `most`, and at least 1."""
    low, high = 1, most
    if affordable(most):
        return most
    while high - low > max(low >> 6, 1):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (middle, high) if affordable(middle) else (low, middle)
    return low
