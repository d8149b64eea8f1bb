"""The counts that cases are aimed at: bands of lengths, and the kernel's own constants."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random

from oracle.core.op import Config, Op
from oracle.spec.op import DefinedOp

TILE = 64  # the commonest
_GOLDEN = (5**0.5 - 1) / 2
_STRIDE = 4  # between the lengths that are packed into one batch
_MOST_MARKS = 12


@dataclass(frozen=True)
class Wish:
    """A case's extreme `axis` should have this `count`. `cell` numbers its dtype and group."""

    axis: str
    count: int
    cell: int | None = None
    beside: Sequence[int] = ()  # for the same batch, the most wanted first
    scaled: bool = False  # the count bounds a product or a quotient with sizes of the configuration
    side: int = 0  # is added once it is scaled

    def count_in(self, rng: Random, config: Config) -> int:
        """A threshold may be on pages, or on tokens times heads, and not on tokens themselves."""
        flat = (x for y in config.values() for x in (y if isinstance(y, tuple) else [y]))
        sizes = [size for size in flat if type(size) is int and size > 1]
        if not (self.scaled and sizes):
            return self.count + self.side
        factor = math.prod(rng.sample(sizes, min(rng.choice((1, 1, 2)), len(sizes))))
        scaled = self.count // factor if self.count > 8 * factor else self.count * factor
        return scaled + self.side


def spread(start: float, turn: int) -> float:
    """Points of [0, 1), of which any run fills it evenly."""
    return (start + turn * _GOLDEN) % 1


def lanes(extremes: Sequence[str]) -> list[str]:
    """The axes to aim along, those first that the op makes large most often."""
    return [axis for axis, _ in Counter(extremes).most_common()]


def open_axes(op: Op) -> dict[str, int]:
    """The choices that may have other sizes than their usual ones, and the largest of those."""
    if not isinstance(op, DefinedOp):
        return {}
    free = [x for x, axis in op.signature.axes.items() if axis.usual and not axis.of]
    keys = [x if x in op.axes() else op.field_of[x] for x in free if not op.declared_sizes(x)]
    return {key: max(op.axes()[key]) for key in keys}


def marks(constants: Sequence[int], most: int) -> list[int]:
    """The constants that need cases of their own. Small powers of two get many in any search."""
    odd = [each for each in constants if each.bit_count() > 1 and 8 < each < most]
    powers = [each for each in constants if each.bit_count() == 1 and 2048 <= each < most]
    return [*odd, *powers][:_MOST_MARKS]


def bands(
    rng: Random, axes: Sequence[str], cell: int, near: Sequence[int], packs: int
) -> Iterator[Wish]:
    """One cell's cases. The axes take turns, and the counts of each spread evenly over two tiles.

    Every other count is beside one of `near`, while there are any. The first `packs` cases of
    each axis also offer all of those, and every fourth count.
    """
    starts = {axis: rng.random() for axis in axes}
    phase = rng.randrange(_STRIDE - 1)  # the first batch stays off the edges, which others meet
    close = [mark + side for side in (1, 0, -1) for mark in near if mark < 8 * TILE]
    for turn in itertools.count():
        comb = _comb(phase + 2 * turn)
        beside = [*comb[:8], *close[:8], *comb[8:]] if turn < packs else ()
        for axis in axes:
            count = math.ceil(2 * TILE * spread(starts[axis], turn))
            if turn % 2 == 0 and turn // 2 < len(close):
                count = close[turn // 2]
            yield Wish(axis, max(count, 1), cell, beside)


def _comb(phase: int) -> list[int]:
    """Every fourth count of two tiles, so ordered that the first few are spread over one."""
    counts = range(1 + phase % _STRIDE, 2 * TILE + 1, _STRIDE)
    return sorted(counts, key=lambda n: 3 * (n > TILE) + (2, 1, 2, 0)[(n - 1) // _STRIDE % 4])


def thresholds(
    axes: Sequence[str], choices: Mapping[str, int], near: Sequence[int]
) -> Iterator[Wish]:
    """Just above, at and just below each mark; then past twice it; then as a scaled threshold.

    Each size of one of the open `choices` may need a compilation, so only a few marks go there.
    """
    for side, mark in itertools.product((1, 0, -1), near):
        chosen = [x for x, most in choices.items() if mark < most and mark in near[:3]]
        yield from (Wish(axis, mark, side=side) for axis in (*chosen, *axes))
    for mark, axis in itertools.product(near, axes):
        yield Wish(axis, 2 * mark, side=1)
    for side, mark, axis in itertools.product((1, 0), near, axes):
        yield Wish(axis, mark, scaled=True, side=side)
