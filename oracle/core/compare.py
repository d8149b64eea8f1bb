"""Compares a result with what was expected: bit for bit, or within a bound."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.core.formats import bits
from oracle.core.violation import Violation


@dataclass(frozen=True)
class Score:
    """How a right result fared. Scores add up with `|`."""

    share: float = 0.0  # the worst error, as a share of its bound
    width: float = math.inf  # the bound over the value, both summed over the tightest result

    @property
    def informative(self) -> bool:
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


def shares(got: Tensor, expected: Tensor, bound: Tensor) -> Tensor:
    """|got - expected| / bound. Equal infinities match, and NaN matches nothing."""
    got = got.double()
    share = (got - expected).abs_().div_(bound).nan_to_num_(nan=math.inf, posinf=math.inf)
    return share.masked_fill_(got == expected, 0)


def within(
    name: str, got: Tensor, expected: Tensor, bound: Tensor, judged: Tensor | None = None
) -> Score:
    """Every element must be within its bound. `judged` selects along the leading axes."""
    share = shares(got, expected, bound)
    if judged is not None and not judged.all():
        share[~judged] = 0
        expected_part, bound_part = expected[judged], bound[judged]
    else:
        expected_part, bound_part = expected, bound
    if not expected_part.numel():
        return Score()
    worst = float(share.max())
    if worst > 1:
        raise mismatch(
            name, got, expected, bound, share, lambda at: f"{expected[at]:.6g} +- {bound[at]:.2g}"
        )
    width = bound_part.sum(-1) / expected_part.abs().sum(-1)
    return Score(worst, float(width.nan_to_num(nan=math.inf, posinf=math.inf).median()))


def same_bits(name: str, got: Tensor, expected: Tensor) -> Score:
    """A copy or an index must be exact: -0 is not 0."""
    wrong = bits(got) != bits(expected)
    if wrong.any():
        raise mismatch(
            name, got, expected, None, wrong, lambda at: f"exactly {_number(expected[at])}"
        )
    return EXACT


def mismatch(
    name: str,
    got: Tensor,
    expected: Tensor,
    bound: Tensor | None,
    share: Tensor,
    wanted: Callable[[tuple[int, ...]], str],
) -> Violation:
    """`share` has each error over its bound, or is true where an exact element is wrong."""
    at, wrong = _index(share), share if share.dtype == torch.bool else share > 1
    facts = f"{name}{list(at) if at else ''} is {_number(got[at])}, expected {wanted(at)}"
    if wrong.numel() > 1:
        facts += f" ({int(wrong.sum()):,} of {wrong.numel():,} elements are wrong)"
    asked = Comparison(got, expected, bound)
    return Violation(
        "wrong value", facts + ".", result=name, index=at, wrong=wrong, comparison=asked
    )


def _index(score: Tensor) -> tuple[int, ...]:
    """Where the first of the highest scores is."""
    flat = score.flatten().float().argmax()
    return tuple(int(each) for each in np.unravel_index(int(flat), tuple(score.shape)))


def _number(element: Tensor) -> str:
    return f"{float(element):.6g}" if element.is_floating_point() else str(int(element))
