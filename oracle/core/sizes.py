"""How big a case may be, and how to draw and shrink a count."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple, TypeVar

from oracle.core.aim import Aim

Item = TypeVar("Item")

# What real models and engines use. A value that is listed twice is drawn twice as often.
HEAD_SIZES = (32, 64, 64, 64, 80, 96, 112, 120, 128, 128, 192, 256)
PAGE_SIZES = (1, 8, 16, 16, 16, 24, 32, 32, 48, 64, 128, 256)
HEADS = (
    *((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 2), (3, 3), (4, 4), (5, 1), (6, 1), (6, 2)),
    *((7, 1), (8, 1), (8, 2), (8, 8), (9, 3), (10, 2), (12, 2), (14, 2), (16, 1), (24, 1)),
    *((28, 4), (32, 8), (40, 2), (20, 20), (64, 4), (71, 1)),
)
EDGES = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65)  # of the boundary cases
_COUNTS = {"1,024": 1024, "2^16": 2**16}


class Size(NamedTuple):
    """The allowance for one case.

    `work` counts elements touched or, for an interpreted kernel, tiles visited. `extreme` names
    the one axis that should be as large as the allowance permits. `edge` numbers the boundary
    cases, which run first and are the same for every seed.
    """

    tokens: int
    work: int
    extreme: str | None = None
    interpreted: bool = False
    edge: int | None = None


def goals_past(noun: str, count: float = math.inf) -> list[str]:
    """The goals that so many of something meet: by default, all of them."""
    return [f"over {name} {noun}" for name, least in _COUNTS.items() if count > least]


def chance(rng: Random, probability: float) -> bool:
    """True with this probability. Hypothesis shrinks it to False."""
    return rng.random() > 1 - probability


def edgy(rng: Random, most: int, least: int = 1, steps: Iterable[int] = ()) -> int:
    """A count in [least, most], usually on or beside a multiple of a step or a power of two."""
    most = max(most, least)
    if chance(rng, 0.5):  # every order of magnitude alike
        top = max(least, most >> rng.randrange(most.bit_length() - least.bit_length() + 1))
        count = rng.randint(max(least, top // 2), top)
    else:
        count = rng.randint(least, most)
    if count < 2 or not chance(rng, 0.65):
        return count
    power = 1 << (count.bit_length() - 1)
    steps = (*steps, *rng.tiles) if isinstance(rng, Aim) else steps
    options = [power, power, *(step for step in (*steps, 16, 32, 64, 128) if step <= count)]
    step = rng.choice(options)
    near = count // step * step + rng.choice((0, 1, -1, 0, 1))
    return near if least <= near <= most else count


def utmost(rng: Random, most: int, steps: Iterable[int] = ()) -> int:
    """A count near `most`, mostly past the last power of two below it, unless it is aimed."""
    if isinstance(rng, Aim) and (count := rng.take(most)):
        return count
    power = 1 << (max(most - 1, 1).bit_length() - 1)
    return edgy(rng, most, min(most, power + 1 if chance(rng, 0.6) else most // 4 + 1), steps)


def token_count(rng: Random, size: Size, cost: int, steps: Iterable[int] = ()) -> int:
    """How many rows a case has, for an op whose work is `cost` elements for each."""
    if size.edge is not None:
        return EDGES[size.edge % len(EDGES)]
    affordable = size.work // (1 + cost // 8192) if size.interpreted else size.work // cost
    most = max(min(size.tokens, affordable), 3)
    return utmost(rng, most, steps) if size.extreme else edgy(rng, most, 1, steps)


def draw_count(rng: Random, size: Size, cost: float) -> int:
    """How many rows of `cost` elements a case has. Now and then there are none."""
    if size.edge is None and not size.extreme and chance(rng, 0.02):
        return 0
    return token_count(rng, size, max(int(cost), 1) * (8 if size.interpreted else 1))


def fewer(count: int, least: int = 1, steps: Iterable[int] = ()) -> list[int]:
    """Smaller counts worth trying: edges from the bottom up, then ever smaller decrements."""
    powers = [1 << bit for bit in range(count.bit_length())]
    edges = {edge + side for edge in (*powers, *steps) for side in (-1, 0, 1)}
    decrements = {count - step for step in (*powers, *steps)}
    options = [least, *sorted(edges), *sorted(decrements)]
    return [option for option in dict.fromkeys(options) if least <= option < count]


def sublists(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Shorter non-empty lists: single items, then the list less a half, a quarter and so on."""
    count = len(items)
    if count < 2:
        return
    for index in range(count) if count <= 16 else (0, count - 1):
        yield [items[index]]
    cut = count // 2
    while cut and count > 2:
        starts = range(0, count, cut)
        for start in starts if len(starts) <= 16 else (0, count - cut):
            yield [*items[:start], *items[start + cut :]]
        cut //= 2


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
