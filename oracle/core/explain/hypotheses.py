"""Rival hypotheses of a failure, and the rule that picks one of them or none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from oracle.core.compare import shares
from oracle.core.op import Explanation

_GAIN = 4  # a change that only just brings an error within its bound explains nothing
IN_PART = "It does so only in some calls: others that this would spoil are right."


class Fit(IntEnum):
    """How well a changed reference reproduces what the kernel returned."""

    NO = 0
    LOOSELY = 1  # within the bound, but the true reference is not much worse
    CLOSELY = 2


class Observation(Protocol):
    """Something that the kernel returned."""

    @property
    def wrong(self) -> bool: ...

    @property
    def alike(self) -> bool:
        """Whether it differs from the failing case in its values alone."""


E = TypeVar("E", bound=Observation)


@dataclass(frozen=True)
class Hypothesis(Generic[E]):
    """What might be said, and its test."""

    explanation: Explanation
    fit: Callable[[E], Fit]


def fit_within(got: Tensor, changed: Tensor, right: Tensor, bound: Tensor) -> Fit:
    """Compare `got` with a changed reference and with the right one, by the same bound."""
    near, far = (float(shares(got, each, bound).max()) for each in (changed, right))
    if near > 1:
        return Fit.NO
    return Fit.CLOSELY if far > max(_GAIN * near, 1) else Fit.LOOSELY


def survivors(hypotheses: Iterable[Hypothesis[E]], observations: Sequence[E]) -> list[Explanation]:
    """The hypotheses that fit every wrong result, and every result on a case like the failing one.

    A fault may need conditions that its hypothesis does not know of, so a right result on another
    case refutes nothing. But hypotheses that foresee all of those too displace the rest, which
    otherwise say that they hold only in part.
    """
    binding = [each for each in observations if each.wrong or each.alike]
    others = [each for each in observations if not (each.wrong or each.alike)]
    standing = [hypothesis for hypothesis in hypotheses if _stands(hypothesis, binding)]
    foreseeing = [each.explanation for each in standing if all(map(each.fit, others))]
    return foreseeing or [_hedged(each.explanation) for each in standing]


def agreed(explanations: Sequence[Explanation]) -> Explanation | None:
    """The first explanation, if all name the same cause."""
    return explanations[0] if len({each.cause for each in explanations}) == 1 else None


def _hedged(explanation: Explanation) -> Explanation:
    return explanation._replace(details=(*explanation.details, IN_PART))


def _stands(hypothesis: Hypothesis[E], observations: Sequence[E]) -> bool:
    decisive = False
    for observation in observations:
        if not (fit := hypothesis.fit(observation)):
            return False
        decisive |= observation.wrong and fit == Fit.CLOSELY
    return decisive
