"""The cases near a case, as far as the kernel takes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oracle.core.case import Case
from oracle.core.op import Op
from oracle.declare import UsageError
from oracle.engine.shrink import OTHER_VALUES

_SEEDS = 6


def takes(op: Op, case: Case) -> bool:
    """Whether the case is valid and within what the kernel declares."""
    try:
        case.validate()
    except UsageError:
        return False
    return not op.refusal(case)


def simpler(op: Op, case: Case) -> Iterator[tuple[str, Case]]:
    """Every way to shrink a case, by name. Those that need a new compilation come late."""
    smaller = [(name, other) for name, other in op.smaller(case) if other != case]
    yield from smaller
    yield from (("plainer", plain) for plain in op.plainer(case))
    for each in op.conditions(case):
        # Before a hazard takes the blame, see whether other values fail without it.
        for step in range(_SEEDS if each.waiver else 1):
            yield f"without {each.name}", each.without.but(seed=case.seed + step)
    for axis in op.sized():
        for value, other in variants(op, case, axis):
            if value == getattr(case, axis):
                break
            yield axis, other
    # A fault that needs the right values may find them in less, under another seed.
    for other in [*dict(reversed(smaller)).values(), *dict(smaller).values()]:
        for step in range(1, _SEEDS // 2 + 1):
            yield OTHER_VALUES, other.but(seed=case.seed + step)


def variants(op: Op, case: Case, axis: str) -> Iterator[tuple[Any, Case]]:
    """The case with each value of an axis, from the simplest on."""
    values = list(dict.fromkeys(op.axes().get(axis, ()) if axis in op.sized() else ()))
    for value in values if axis.endswith("dtype") else sorted(values):
        yield value, op.reconfigure(case, axis, value)


def stripped(op: Op, case: Case, unwanted: set[str]) -> Case:
    """The case without these conditions, where the kernel takes it so."""
    for name in sorted(unwanted):
        for condition in op.conditions(case):
            if condition.name == name and takes(op, condition.without):
                case = condition.without
                break
    return case
