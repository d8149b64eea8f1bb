"""The judge that comes from a reference alone. docs/defining-an-op.md derives it.

The reference is run again and again with each computed value rounded, four times as coarsely as a
kernel may, on a grid that is shifted at random. An element is right if it lies no further from
the exact result than the furthest of those runs does.

A coarser rounding does not make a jump larger, as when another expert is chosen. So a run that
decides anything otherwise is made again with the exact run's decisions, and the difference between
the two counts four times.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oracle.core.compare import Score, shares
from oracle.core.expectations import Expectation, Interval, Outputs, Within
from oracle.core.formats import FORMATS, Precision, bits
from oracle.core.violation import Violation
from oracle.declare import UsageError, dtype_name
from oracle.runtimes.dispatch import Operator
from oracle.spec.following import (
    SELECTIONS,
    Arguments,
    Following,
    Keywords,
    Kind,
    decision,
    in_place,
    is_float,
    name_of,
)

Array = np.typing.NDArray[np.float64]

STAGES = (2, 4, 8, 16, 32, 64)  # runs, after each of which the result is looked at
COARSER = 4
MARGIN = 1.125
_FLOAT32 = FORMATS["float32"]
_FUNCTION_UNIT = 4 * _FLOAT32.unit  # float32's exp, rsqrt and so on are right to two last places
_PRODUCTS = ("mm", "bmm", "mv", "dot", "convolution")
_STEEP = ("exp", "exp2", "expm1", "sigmoid", "sin", "cos", "tan", "pow", "softplus")


class Rounding(Following):
    """One run. Equal values round alike, so ties stay ties and their errors add up."""

    def __init__(
        self, precision: Precision, seed: int, decisions: Sequence[Tensor], keep: bool = False
    ) -> None:
        """`decisions` are those of the exact run. With `keep`, this run takes them too."""
        super().__init__()
        self._decisions, self._keep = iter(decisions), keep
        self.changed: set[str] = set()  # the steps that decided otherwise
        declared = precision.weights.unit > precision.result.unit
        unit = max(precision.operands.unit, precision.weights.unit * declared, _FUNCTION_UNIT)
        self._unit, self._precision = COARSER * unit, precision
        self._random, self._seed = np.random.default_rng(seed), seed

    def step(self, operator: Operator, kind: Kind, args: Arguments, kwargs: Keywords) -> Any:
        found = self._rounded_step(operator, kind, args, kwargs)
        if (decided := decision(operator, args, found)) is not None:
            exact = next(self._decisions, decided)
            if exact.shape == decided.shape and not torch.equal(bits(exact), bits(decided)):
                self.changed.add(name_of(operator))
                if self._keep:
                    decided.copy_(exact)
        return found

    def _rounded_step(
        self, operator: Operator, kind: Kind, args: Arguments, kwargs: Keywords
    ) -> Any:
        name = name_of(operator)
        if kind is Kind.MOVES:
            unordered = name == "topk" or (name == "sort" and not kwargs.get("stable"))
            return self._any_tie(operator, args, kwargs) if unordered else operator(*args, **kwargs)
        sizes = self._sizes(operator, args, kwargs) if kind is Kind.ADDS_UP else None
        kept = args[: in_place(operator)]
        found = operator(*kept, *(self._operand(name, x) for x in args[len(kept) :]), **kwargs)
        if not is_float(found) or found.dtype != torch.float64:
            return found
        values = found.numpy()  # whose calls cost a fifth of torch's
        self._round(values)
        if sizes is not None:
            values += self._sum_error(values, sizes[0].numpy(), sizes[1])
        np.copyto(values, 0, where=abs(values) < _FLOAT32.tiny)  # float32 may flush it
        return found

    def _round(self, values: Array) -> None:
        """Give each value a relative error of up to the unit, at any magnitude."""
        shift, half = 2 ** self._random.random(), int(self._unit * 2**52)
        values *= shift
        words = values.view(np.int64)
        words += half
        words &= -2 * half
        values /= shift

    def _operand(self, name: str, x: object) -> object:
        stored = self._precision.tiny > _FLOAT32.tiny and (name == "mul" or name in _PRODUCTS)
        steep = name in _STEEP and self._unit == COARSER * _FUNCTION_UNIT  # exp(x) is 2^(x log2 e)
        rounds = steep or name in _PRODUCTS or self._precision.rounds_inputs
        if not (stored or rounds) or not isinstance(x, Tensor) or x.dtype != torch.float64:
            return x
        values = x.numpy().copy()
        if stored:  # a factor is often held in the dtype, where it has few digits near 0
            step = 2 * COARSER * self._precision.tiny * 2 ** -self._random.random()
            values /= step
            np.rint(values, out=values)
            values *= step
        if rounds:  # in a matrix product, this stands for the rounding of each term
            self._round(values)
        return torch.from_numpy(values)

    def _sizes(
        self, operator: Operator, args: Arguments, kwargs: Keywords
    ) -> tuple[Tensor, float] | None:
        """The sum of the magnitudes of each element's terms, and the most terms that one has."""
        if not any(map(is_float, args)):
            return None
        sizes = operator(*(x.abs() if is_float(x) else x for x in args), **kwargs)
        name, first = name_of(operator), args[0]
        if name in ("sum", "mean"):
            return sizes, first.numel() / max(sizes.numel(), 1)
        if name == "cumsum":
            return sizes, first.shape[args[1]] if first.dim() else 1
        if name in _PRODUCTS:
            return sizes, args[1][0].numel() if name == "convolution" else first.shape[-1]
        ones = operator(*(torch.ones_like(x) if is_float(x) else x for x in args), **kwargs)
        return sizes, float(ones.abs().max()) if ones.numel() else 1

    def _sum_error(self, total: Array, sizes: Array, terms: float) -> Array:
        """Roundings at the size of the terms, which cancel, and of the total, which may not."""
        most = (COARSER * math.sqrt(terms) * sizes + terms * abs(total)) * self._precision.sums.unit
        return np.where(np.isfinite(most), most * self._random.uniform(-1, 1, total.shape), 0)

    def _any_tie(self, operator: Operator, args: Arguments, kwargs: Keywords) -> object:
        """torch leaves the order of equal values open, so each run takes another."""
        x, later = args[0], args[2:] if name_of(operator) == "topk" else args[1:]
        dim = later[0] if later else kwargs.get("dim", -1)
        if not x.dim() or in_place(operator):
            return operator(*args, **kwargs)
        count = x.shape[dim]
        order = torch.from_numpy(self._random.permutation(count))
        order = torch.arange(count).flip(0) if self._seed % 4 == 0 else order
        values, indices = operator(x.index_select(dim, order), *args[1:], **kwargs)
        return values, order[indices]


class Spread:
    """How far the runs so far lie from the exact results. More are made only when needed."""

    def __init__(
        self,
        run: Callable[[Rounding], Mapping[str, Tensor]],
        exact: Mapping[str, Tensor],
        decisions: Sequence[Tensor],
        precision: Precision,
    ) -> None:
        self._decisions = decisions
        self._indices = {name for name, values in exact.items() if not values.is_floating_point()}
        self.exact = {name: values.double() for name, values in exact.items()}
        self._run, self._precision, self._runs = run, precision, 0
        self._furthest = {name: torch.zeros_like(values) for name, values in self.exact.items()}

    def after(self, runs: int, name: str) -> Tensor:
        """NaN or infinity marks an element that rounding can turn into anything."""
        while self._runs < runs:
            for each, distance in self._distances(self._runs).items():
                torch.maximum(self._furthest[each], distance, out=self._furthest[each])
            self._runs += 1
        return self._furthest[name]

    @np.errstate(all="ignore")
    def _distances(self, seed: int) -> dict[str, Tensor]:
        try:
            results = self._run(free := Rounding(self._precision, seed, self._decisions))
            found = {name: _distance(x, self.exact[name]) for name, x in results.items()}
            kept = free.changed and Rounding(self._precision, seed, self._decisions, keep=True)
            for name, values in self._run(kept).items() if kept else ():
                jump = _distance(results[name], values.double())
                if name in self._indices and free.changed.intersection(SELECTIONS):
                    jump.masked_fill_(jump > 0, math.inf)  # one index is no nearer than another
                found[name].add_(jump, alpha=COARSER - 1)
        except UsageError:  # a rounding has changed a size, or led to an index out of range
            return {name: torch.full_like(x, math.nan) for name, x in self.exact.items()}
        return found


def _distance(values: Tensor, others: Tensor) -> Tensor:
    """Equal infinities are 0 apart."""
    return (values.double() - others).abs_().masked_fill_(values == others, 0)


class Verdicts:
    """Whether a kernel has failed after every run, in this process.

    Its later failures only sort themselves into findings, so a gross one need not wait for all the
    runs. Each finding is confirmed in a new process, where this starts afresh.
    """

    failed = False


class WithinSpread(Expectation):
    """More runs only widen the bound, so a result that passes early would pass after them all."""

    def __init__(self, spread: Spread, name: str, verdicts: Verdicts) -> None:
        self._spread, self._name, self._verdicts = spread, name, verdicts

    def check(self, name: str, outputs: Outputs) -> Score:
        got = outputs[name]
        for runs in STAGES[:-1]:
            within = self.within(runs, got.dtype)
            try:
                return within.check(name, outputs)
            except Violation as violation:
                wrong = violation.evidence["wrong"]
                worst = float(shares(got, within.values, within.bounds)[wrong].max())
                if self._verdicts.failed and runs * math.log2(worst) >= 24:
                    raise
        try:
            return self.within(STAGES[-1], got.dtype).check(name, outputs)
        except Violation:
            self._verdicts.failed = True
            raise

    def interval(self, dtype: torch.dtype) -> Interval:
        values, bounds = self.within(STAGES[-1], dtype).interval(dtype)
        return Interval(values.nan_to_num(0, math.inf, -math.inf), bounds)

    def estimate(self, dtype: torch.dtype) -> Interval:
        return self.within(STAGES[3], dtype).interval(dtype)

    def within(self, runs: int, dtype: torch.dtype) -> Within:
        exact, bounds = (
            self._spread.exact[self._name],
            MARGIN * self._spread.after(runs, self._name),
        )
        if dtype.is_floating_point:
            result = FORMATS[dtype_name(dtype)]
            bounds.add_(exact.nan_to_num(0, 0, 0).abs_(), alpha=result.unit).add_(2 * result.tiny)
        judged = bounds.isfinite()
        return Within(exact, bounds, None if judged.all() else judged)
