"""The cases near a case, as far as the kernel takes them."""

from __future__ import annotations

from collections.abc import Iterator

from oracle.core.case import Case
from oracle.core.op import C, Op, takes
from oracle.engine.messages import Move, Stage

_SEEDS = 6


def simpler(op: Op, case: C) -> Iterator[tuple[Move, C]]:
    """Every way to shrink a case."""
    smaller = [(name, other) for name, other in op.smaller(case) if other != case]
    boldest, lengths = dict(reversed(smaller)), _lengths(case)
    for name, other in smaller:
        drops_items = _lengths(boldest[name]) != lengths
        yield Move(Stage.ITEMS if drops_items else Stage.SIZES, name), other
    yield from ((Move(Stage.PLAINER), plain) for plain in op.plainer(case))
    for each in op.conditions(case):
        # Before a hazard takes the blame, see whether other values fail without it.
        for step in range(_SEEDS if each.waiver else 1):
            yield Move(Stage.CONDITIONS, each.name), each.without.but(seed=case.seed + step)
    for axis in op.sized():
        own = getattr(case, axis)  # which may have shrunk to a size that is not listed
        for value, other in variants(op, case, axis):
            if value == own or (isinstance(value, int) and isinstance(own, int) and value > own):
                break
            yield Move(Stage.CHOICES, axis), other
    # A fault that needs the right values may find them in a smaller case under another seed.
    for other in [*boldest.values(), *dict(smaller).values()]:
        for step in range(1, _SEEDS // 2 + 1):
            yield Move(Stage.OTHER_VALUES), other.but(seed=case.seed + step)


def _lengths(case: Case) -> dict[str, int]:
    return {name: len(value) for name, value in vars(case).items() if isinstance(value, tuple)}


def variants(op: Op, case: C, axis: str) -> Iterator[tuple[object, C]]:
    """The case with each value of an axis, from the simplest on."""
    values = list(dict.fromkeys(op.axes()[axis]))
    for value in values if axis.endswith("dtype") else sorted(values):
        yield value, op.reconfigure(case, axis, value)


def stripped(op: Op, case: C, unwanted: set[str]) -> C:
    """The case without these conditions, where the kernel takes it so."""
    for name in sorted(unwanted):
        for condition in op.conditions(case):
            if condition.name == name and takes(op, condition.without):
                case = condition.without
                break
    return case
