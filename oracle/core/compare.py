"""The three ways to judge a result: bit for bit, as a nearest value, or within a bound."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.core.formats import FORMATS, bits, saturate
from oracle.core.violation import Violation


@dataclass(frozen=True)
class Score:
    """How a right result fared. Scores add up with `|`."""

    share: float = 0.0  # the worst error, as a share of its bound
    width: float = math.inf  # the bound over the value, both summed over the tightest result

    @property
    def telling(self) -> bool:
        """Whether the bound was narrow enough to have caught anything."""
        return self.width < 1

    def __or__(self, other: Score) -> Score:
        return Score(max(self.share, other.share), min(self.width, other.width))


EXACT = Score(0.0, 0.0)


class Comparison(NamedTuple):
    """What was asked of `got`: the same bits if there is no bound. An infinite one asks nothing."""

    got: Tensor
    expected: Tensor
    bound: Tensor | None = None


_note: ContextVar[Callable[[Comparison], None] | None] = ContextVar("note", default=None)


@contextlib.contextmanager
def noting(failing: int | None = None) -> Iterator[list[Comparison]]:
    """Inside, comparisons are listed and not made: this tells what any judge expects.

    Each passes, but for the one at the index `failing`.
    """
    noted: list[Comparison] = []

    def note(comparison: Comparison) -> None:
        noted.append(comparison)
        if len(noted) - 1 == failing:
            raise Violation("wrong value", "")

    token = _note.set(note)
    try:
        yield noted
    finally:
        _note.reset(token)


def shares(got: Tensor, expected: Tensor, bound: Tensor) -> Tensor:
    """|got - expected| / bound. Equal infinities match, and NaN matches nothing."""
    got = got.double()
    share = (got - expected).abs_().div_(bound).nan_to_num_(nan=math.inf, posinf=math.inf)
    return share.masked_fill_(got == expected, 0)


def within(
    name: str, got: Tensor, expected: Tensor, bound: Tensor, judged: Tensor | None = None
) -> Score:
    """Every element must be within its bound. `judged` selects along the leading axes."""
    if note := _note.get():
        bound = bound.expand(got.shape).clone()
        if judged is not None:
            bound[~judged] = math.inf
        note(Comparison(got, expected, bound))
        return Score()
    share = shares(got, expected, bound)
    if judged is not None:
        share[~judged] = 0
        expected_part, bound_part = expected[judged], bound[judged]
    else:
        expected_part, bound_part = expected, bound
    if not expected_part.numel():
        return Score()
    worst = float(share.max())
    if worst > 1:
        at = _index(share)
        wanted = f"{expected[at]:.6g} +- {bound[at]:.2g}"
        raise _mismatch(name, Comparison(got, expected, bound), share > 1, at, wanted)
    width = bound_part.sum(-1) / expected_part.abs().sum(-1)
    return Score(worst, float(width.nan_to_num(nan=math.inf, posinf=math.inf).median()))


def same_bits(name: str, got: Tensor, expected: Tensor) -> Score:
    """A copy or an index must be exact: -0 is not 0."""
    if note := _note.get():
        note(Comparison(got, expected))
        return Score()
    wrong = bits(got) != bits(expected)
    if wrong.any():
        at = _index(wrong)
        wanted = f"exactly {_number(expected[at])}"
        raise _mismatch(name, Comparison(got, expected), wrong, at, wanted)
    return EXACT


def nearest(name: str, got: Tensor, exact: Tensor) -> Score:
    """A quantised value must be a nearest one, saturating.

    Within four float32 roundings of a tie either neighbour will do, since a kernel may divide by
    the scale or multiply by its reciprocal.
    """
    slack = 4 * FORMATS["float32"].unit
    one, other = (saturate(exact * (1 + side * slack), got.dtype).float() for side in (-1, 1))
    if note := _note.get():
        note(Comparison(got, (one.double() + other) / 2, (one.double() - other).abs() / 2))
        return Score()
    value = got.float()
    wrong = ~((value >= torch.minimum(one, other)) & (value <= torch.maximum(one, other)))
    if wrong.any():
        at = _index(wrong)
        wanted = f"{_number(saturate(exact[at], got.dtype))}, the nearest to {exact[at]:.9g}"
        raise _mismatch(name, Comparison(got, value.where(~wrong, one)), wrong, at, wanted)
    return EXACT


def _index(score: Tensor) -> tuple[int, ...]:
    """Where the first of the highest scores is."""
    flat = score.flatten().float().argmax()
    return tuple(int(each) for each in np.unravel_index(int(flat), tuple(score.shape)))


def _number(element: Tensor) -> str:
    return f"{float(element):.6g}" if element.is_floating_point() else str(int(element))


def _mismatch(
    name: str, asked: Comparison, wrong: Tensor, at: tuple[int, ...], wanted: str
) -> Violation:
    facts = f"{name}{list(at) if at else ''} is {_number(asked.got[at])}, expected {wanted}"
    if wrong.numel() > 1:
        facts += f" ({int(wrong.sum()):,} of {wrong.numel():,} elements are wrong)"
    return Violation(
        "wrong value", facts + ".", result=name, index=at, wrong=wrong, comparison=asked
    )
