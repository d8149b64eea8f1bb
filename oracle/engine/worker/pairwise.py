"""Choosing configurations: at random where they are free, and pairwise where each is compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from random import Random

from oracle.core.op import Config, Op
from oracle.declare import UsageError

_CANDIDATES = 24
_TRIES = 2000


def random_config(
    rng: Random, op: Op, axes: Mapping[str, Sequence[object]] | None = None
) -> Config:
    axes = axes or op.axes()
    for _ in range(_TRIES):
        if op.allows(config := {axis: rng.choice(values) for axis, values in axes.items()}):
            return config
    raise UsageError(
        "no combination of its layout, dtypes and sizes is possible; check the options"
    )


def pairwise(rng: Random, op: Op, count: int) -> list[Config]:
    """Configurations that cover every value, and then pairs of values, as soon as they can."""
    values: set[tuple[str, object]] = set()
    pairs: set[tuple[tuple[str, object], ...]] = set()

    def novelty(config: Config) -> tuple[int, int]:
        return len(set(config.items()) - values), len(set(combinations(config.items(), 2)) - pairs)

    chosen = []
    for _ in range(count):
        best = max((random_config(rng, op) for _ in range(_CANDIDATES)), key=novelty)
        values.update(best.items())
        pairs.update(combinations(best.items(), 2))
        chosen.append(best)
    return chosen
