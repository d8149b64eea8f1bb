"""What an op demands of each result, as data. The judge checks it, and a script prints it."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.compare import EXACT, Score, mismatch, same_bits, within
from oracle.core.formats import FORMATS, bits, limits, saturate
from oracle.core.violation import Violation

Outputs = Mapping[str, Tensor]


class Interval(NamedTuple):
    """Each element lies within `bounds` of `values`. Without bounds, it has their very bits.

    An infinite bound asks nothing.
    """

    values: Tensor
    bounds: Tensor | None = None

    def reshaped(self, shape: tuple[int, ...]) -> Interval:
        bounds = None if self.bounds is None else self.bounds.reshape(shape)
        return Interval(self.values.reshape(shape), bounds)


class Expectation(ABC):
    @abstractmethod
    def check(self, name: str, outputs: Outputs) -> Score:
        """Raise `Violation` unless `outputs[name]` is as expected."""

    def interval(self, dtype: torch.dtype) -> Interval | None:
        """The demand on each element of a result in this dtype, if it can be put that way."""
        return None

    def estimate(self, dtype: torch.dtype) -> Interval | None:
        """About the same, where that is cheaper."""
        return self.interval(dtype)


Expectations = Mapping[str, Expectation]


def judge(expectations: Expectations, outputs: Outputs) -> Score:
    """A result that is missing here is optional: the caller has checked the others."""
    score = Score()
    for name, expectation in expectations.items():
        if name in outputs:
            score |= expectation.check(name, outputs)
    return score


@dataclass(frozen=True)
class Within(Expectation):
    """|result - values| <= bounds, for each element that `judged` selects.

    Infinity is right too, where the bound reaches past the dtype's range.
    """

    values: Tensor
    bounds: Tensor
    judged: Tensor | None = None  # boolean, over the leading axes
    secondary: bool = False  # its bound says nothing of how much the case tells, as for an LSE

    def check(self, name: str, outputs: Outputs) -> Score:
        got, values = outputs[name].reshape(self.values.shape), self.values
        if got.itemsize > 1 and got.isinf().any():
            beyond = values.abs() + self.bounds > limits(got.dtype)[1]
            values = torch.where(beyond & (got == values.sign() * math.inf), got.double(), values)
        score = within(name, got, values, self.bounds, self.judged)
        return Score(score.share) if self.secondary else score

    def interval(self, dtype: torch.dtype) -> Interval:
        bounds = self.bounds.expand(self.values.shape).clone()
        if self.judged is not None:
            bounds[~self.judged] = math.inf
        return Interval(self.values, bounds)


@dataclass(frozen=True)
class Exact(Expectation):
    """The bits of `values`, except that one NaN is as good as another."""

    values: Tensor

    def check(self, name: str, outputs: Outputs) -> Score:
        got, values = outputs[name].reshape(self.values.shape), self.values
        if torch.equal(bits(got), bits(values)):
            return EXACT
        if got.is_floating_point():
            both_nan = got.float().isnan() & values.float().isnan()
            values = torch.where(both_nan, bits(got), bits(values)).view(got.dtype)
        return same_bits(name, got, values)

    def interval(self, dtype: torch.dtype) -> Interval:
        return Interval(self.values)


@dataclass(frozen=True)
class Nearest(Expectation):
    """The value of the result's dtype that is nearest to `exact`, saturating.

    Within `slack` of a tie either neighbour will do. By default that is four float32 roundings,
    since a kernel may divide by a scale or multiply by its reciprocal.
    """

    exact: Tensor
    slack: Tensor | None = None

    def check(self, name: str, outputs: Outputs) -> Score:
        got = outputs[name].reshape(self.exact.shape)
        low, high = self._neighbours(got.dtype)
        value = got.float()
        wrong = ~((value >= low) & (value <= high))
        if not wrong.any():
            return EXACT

        def wanted(at: tuple[int, ...]) -> str:
            nearest = float(saturate(self.exact[at], got.dtype))
            return f"{nearest:.6g}, the nearest to {self.exact[at]:.9g}"

        raise mismatch(name, got, value.where(~wrong, low), None, wrong, wanted)

    def interval(self, dtype: torch.dtype) -> Interval:
        low, high = (each.double() for each in self._neighbours(dtype))
        return Interval((low + high) / 2, (high - low) / 2)

    def _neighbours(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        usual = 4 * FORMATS["float32"].unit * self.exact.abs().nan_to_num(posinf=0)
        slack = usual if self.slack is None else self.slack
        low, high = (saturate(self.exact + side * slack, dtype).float() for side in (-1, 1))
        return low, high


class AnyOf(Expectation):
    """One of several bounds around the same values holds for the whole result."""

    def __init__(self, *options: Within) -> None:
        self.options = options

    def check(self, name: str, outputs: Outputs) -> Score:
        *first, last = self.options
        for option in first:
            try:
                return option.check(name, outputs)
            except Violation:
                continue
        return last.check(name, outputs)

    def interval(self, dtype: torch.dtype) -> Interval:
        bounds = [option.interval(dtype).bounds for option in self.options]
        widest = torch.stack([each for each in bounds if each is not None]).amax(0)
        return Interval(self.options[0].values, widest)


class AllOf(Expectation):
    """The first expectation is of single elements, and the others add to it."""

    def __init__(self, *parts: Expectation) -> None:
        self.parts = parts

    def check(self, name: str, outputs: Outputs) -> Score:
        return functools.reduce(operator.or_, (part.check(name, outputs) for part in self.parts))

    def interval(self, dtype: torch.dtype) -> Interval | None:
        return self.parts[0].interval(dtype)


@dataclass(frozen=True)
class Depending(Expectation):
    """An expectation that follows from other results, as a stored key does from the rotated one."""

    on: Callable[[Outputs], Expectation]

    def check(self, name: str, outputs: Outputs) -> Score:
        return self.on(outputs).check(name, outputs)


@dataclass(frozen=True)
class Satisfies(Expectation):
    """A predicate, for results of which several are right. `example` is one of those.

    The predicate gives one truth value, or a tensor of them over the result's leading axes.
    """

    predicate: Callable[[Outputs], Tensor | bool]
    title: str
    example: Tensor

    def check(self, name: str, outputs: Outputs) -> Score:
        got, holds = outputs[name], torch.as_tensor(self.predicate(outputs))
        if holds.all():
            return EXACT
        place = (~holds).nonzero()[0].tolist()
        wrong = (~holds)[(..., *[None] * (got.dim() - holds.dim()))].expand(got.shape)
        shown, example = (each[tuple(place)].flatten()[:8].tolist() for each in (got, self.example))
        facts = (
            f"{name}{place or ''} does not satisfy `{self.title}`: it begins {shown},"
            f" where the reference has {example}."
        )
        raise Violation("wrong value", facts, result=name, wrong=wrong)
