"""Cases on which to test what a shrunk case suggests. They need no new compilation."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from random import Random

from oracle.core.case import Case
from oracle.core.op import C, Op, takes
from oracle.core.sizes import Size
from oracle.engine.when import size_of
from oracle.engine.worker.neighbours import stripped

SMALL = (Size(24, 2**18), Size(150, 2**19))
SMALL_IF_INTERPRETED = (Size(20, 40, interpreted=True),)
_VALUES = ("probe", "peak", "k_gain", "v_gain", "exponents")  # the fields that change no shape
_DRAWS, _STEPS = 36, 22


def names(op: Op, case: C) -> set[str]:
    return {each.name for each in op.conditions(case)}


def like(op: Op, case: C, other: C, also: Collection[str] = ()) -> C | None:
    """`other` with no conditions but the case's and these, if the kernel takes it so."""
    allowed = names(op, case) | set(also)
    for _ in range(3):  # taking one out may bring another in
        other = stripped(op, other, names(op, other) - allowed)
    return other if names(op, other) <= allowed and takes(op, other) else None


def draws(op: Op, case: C, sizes: Sequence[Size]) -> Iterator[C]:
    """Cases in its configuration, as a search would draw them."""
    for index, size in zip(range(_DRAWS), itertools.cycle(sizes)):
        yield op.drop_waived(op.generate(Random(f"kin {index}"), op.config(case), size))


def typical(op: Op, case: C, sizes: Sequence[Size]) -> Iterator[C]:
    """Cases of other sizes with just the same conditions."""
    for other in draws(op, case, sizes):
        if (found := like(op, case, other)) and names(op, found) == names(op, case):
            yield found


def longer(op: Op, case: C, sizes: Sequence[Size]) -> Iterator[C]:
    """For a case of one token to a sequence, in which a token and its sequence are one."""
    for other in draws(op, case, sizes) if _lengths(op).isdisjoint(names(op, case)) else ():
        if (found := like(op, case, other, _lengths(op))) and names(op, found) > names(op, case):
            yield found


def without(op: Op, case: C, other: C, need: str, any_features: bool) -> C | None:
    """`other` with no hazards but the case's, and without the need. Its lengths may be any."""
    bare = stripped(op, other, {need})
    features = {each.name for each in op.conditions(bare) if not each.waiver}
    return like(op, case, bare, (features if any_features else _lengths(op)) - {need})


def _lengths(op: Op) -> set[str]:
    """The conditions that say no more than that sequences have several tokens."""
    ragged = getattr(getattr(op, "signature", None), "ragged", None)
    return {"query_start", ragged.name} if ragged else {"query_start"}


def grown(op: Op, case: C) -> C:
    """A little larger in each size that it has neighbours in."""
    for step in range(_STEPS):
        larger = [x for _, x in op.nearby(case) if _bulk(x) > _bulk(case) and takes(op, x)]
        case = larger[step % len(larger)] if larger else case
    return case


def _bulk(case: Case) -> int:
    return sum(size_of(value) for name, value in case.to_json().items() if "seed" not in name)


def plain(op: Op, case: C) -> Iterator[C]:
    """The same sizes with ordinary values, in which every element counts."""
    ordinary = {"probe": "normal", "peak": 1.0, "exponents": (0, 0)}
    fields = {name: value for name, value in ordinary.items() if name in vars(case)}
    others = [case.but(seed=case.seed + step, **fields) for step in (2, 3)]
    return (each for each in (case.but(seed=case.seed + 1), *others) if takes(op, each))


def louder(op: Op, case: C, donors: Collection[C]) -> Iterator[C]:
    """The same sizes with larger logits, and with the values of other cases."""
    fields = vars(case)
    others = [case.but(peak=fields["peak"] * n) for n in (4, 16, 64) if "peak" in fields]
    for donor in donors:
        others.append(case.but(**{x: vars(donor)[x] for x in _VALUES if x in fields}))
    return (each for each in others if each != case and takes(op, each))
