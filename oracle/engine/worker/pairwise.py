"""Choosing configurations: at random, and so that a few of them cover pairs of values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from random import Random

from oracle.core.op import Config, Op
from oracle.declare import UsageError

Axes = Mapping[str, Sequence[object]]
_CANDIDATES = 16
_TRIES = 2000


def random_config(rng: Random, op: Op, axes: Axes | None = None) -> Config:
    axes = axes or op.axes()
    for _ in range(_TRIES):
        if op.allows(config := {axis: rng.choice(values) for axis, values in axes.items()}):
            return config
    raise UsageError(
        "no combination of its layout, dtypes and sizes is possible; check the options"
    )


def pinned_config(rng: Random, op: Op, pins: Axes) -> Config:
    """One with the pinned values, unless they go with nothing."""
    with contextlib.suppress(UsageError):
        return random_config(rng, op, {**op.axes(), **pins})
    return random_config(rng, op)


def groups(op: Op) -> list[Axes]:
    """For each size of group, the pairs of heads that have it."""
    found: dict[tuple[str, int], list[object]] = {}
    for axis, values in op.axes().items():
        for pair in values:
            if isinstance(pair, tuple) and len(pair) == 2 and all(type(x) is int for x in pair):
                found.setdefault((axis, max(pair) // max(min(pair), 1)), []).append(pair)
    return [{axis: pairs} for (axis, _), pairs in found.items()] or [{}]


def cells(rng: Random, op: Op) -> list[Axes]:
    """Each dtype with each size of group. Those of 16 bits come first, and those of caches last."""
    axes = op.axes()
    dtypes = [(x, y) for x in axes if x.endswith("dtype") for y in dict.fromkeys(axes[x])]
    # A kernel's only cache dtype needs no cells of its own.
    dtypes = [(x, y) for x, y in dtypes if x == "dtype" or (len(axes[x]) > 1 and y != "auto")]
    found = [{axis: [dtype], **group} for axis, dtype in dtypes for group in groups(op)] or [{}]
    rng.shuffle(found)
    return sorted(found, key=_rank)


def _rank(cell: Axes) -> int:
    return 2 if "dtype" not in cell else int(cell["dtype"][0] == "float32")


def pairwise(
    rng: Random,
    op: Op,
    count: int,
    needs: Sequence[Axes] = (),
    axes: Sequence[str] = (),
    taken: Callable[[Config], bool] = lambda _: True,
) -> Iterator[Config]:
    """Configurations that cover every value, and then pairs of values, as soon as they can.

    Each is made for the first of the `needs` that none before it meets. If `axes` are given,
    only those count. One that is `taken` by the kernel is preferred.
    """
    values: set[tuple[str, object]] = set()
    pairs: set[tuple[tuple[str, object], ...]] = set()
    every, left = op.axes(), list(needs)

    def novelty(config: Config) -> tuple[int, ...]:
        items = [(axis, config[axis]) for axis in axes or every]
        new = set(items) - values, set(combinations(items, 2)) - pairs
        return len(new[0]), sum(meets(config, need) for need in left), len(new[1])

    while count:
        try:
            within = {**every, **(left.pop(0) if left else {})}
            candidates = [random_config(rng, op, within) for _ in range(_CANDIDATES)]
        except UsageError:
            if within == every:
                raise
            continue
        candidates.sort(key=novelty, reverse=True)
        best = next(filter(taken, candidates), candidates[0])
        values.update(best.items())
        pairs.update(combinations([(axis, best[axis]) for axis in every], 2))
        left, count = [need for need in left if not meets(best, need)], count - 1
        yield best


def to_compile(rng: Random, op: Op, count: int, taken: Callable[[Config], bool]) -> list[Config]:
    """They have each 16-bit dtype with each size of group, each value, and then the other cells."""
    every, axes = cells(rng, op), op.axes()
    first = [cell for cell in every if not _rank(cell)]
    values = [{axis: [value]} for axis in axes for value in dict.fromkeys(axes[axis])]
    dtypes = [each for each in values if "dtype" in each]
    return list(
        pairwise(rng, op, count, [*first[:1], *dtypes, *first, *values, *every], taken=taken)
    )


def meets(config: Config, pins: Axes) -> bool:
    return all(config[axis] in values for axis, values in pins.items())
