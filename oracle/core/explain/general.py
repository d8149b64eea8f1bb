"""Accounts that hold for any op, tried where its own give none."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.expectations import Interval
from oracle.core.explain import slips, whereabouts
from oracle.core.explain.diagnosis import Call, Diagnosis, Spent
from oracle.core.explain.hypotheses import Fit, Hypothesis, agreed, fit_within, survivors
from oracle.core.explain.rounding import nudged
from oracle.core.explain.tensors import edited, named_tensors, nouns
from oracle.core.explain.words import times
from oracle.core.op import Explanation
from oracle.core.stream import Stream
from oracle.declare import UsageError

_SECONDS = 8  # of CPU time, for all hypotheses
_FEWEST_WRONG = 8  # elements, over all calls, that a hypothesis of the wrong ones alone must give
_NUDGES = 8
_LEAST_GAIN = 0.05
# In a product, one factor's last lanes are lost with the other's last rows, and any has the gain.
_YIELDS_TO = {"dropped-tail": "dropped-lanes", "wrong-factor": "output-gain"}
_LARGE = 10  # exp of 11.1 overflows float16


class Guess(NamedTuple):
    """`expected` is None where the reference does not take the changed inputs."""

    words: Explanation
    expected: Callable[[Call], Interval | None]
    in_parts: bool = True  # whether a kernel is likely to do so in only a part of its result


class GeneralStudy:
    """`calls` begin with the failing one. Those that are wrong are so in the same result."""

    def __init__(self, diagnosis: Diagnosis, calls: Sequence[Call]) -> None:
        self.diagnosis, self.op, self.calls = diagnosis, diagnosis.op, calls
        self.name: str = diagnosis.violation.evidence["result"]
        self.wrong = [call for call in calls if call.wrong]
        self._right: dict[int, Interval | None] = {}
        self._deadline = time.process_time() + _SECONDS

    def explanation(self) -> Explanation | None:
        """A small case fits nearly anything, so some call of other sizes must be wrong too."""
        if overflow := self._overflow():
            return overflow
        if all(call.alike for call in self.wrong) or not self.right(self.calls[0]):
            return None
        if value := whereabouts.common_value(self.wrong):
            return self._left_at_zero() if value == "0" else None
        guesses = [each for each in self._guesses() if self._fit(each, False, self.calls[0])]
        if found := self._survivors(guesses, whole=True):
            return _one_of(found)
        if found := self._scaled_rows():
            return found[0]
        count = sum(int(whereabouts.wrong_of(call).sum()) for call in self.wrong)
        # A wrong truth value can be only one thing, so whatever flips it would fit.
        if count < _FEWEST_WRONG or self.calls[0].outputs[self.name].dtype == torch.bool:
            return None
        partly = _one_of(self._survivors([each for each in guesses if each.in_parts], whole=False))
        detail = "That gives each wrong element. Elsewhere the result is right."
        return partly and partly._replace(details=(detail,))

    def scatters(self) -> bool | None:
        """Whether its errors change at random with the inputs' low bits, as roundings do."""
        first = self.calls[0]
        tries = (edited(first.inputs, partial(_nudge, seed)) for seed in range(_NUDGES))
        errors = [self._errors(x) for x in (first, *map(self.diagnosis.call, tries)) if x]
        if len(errors) <= _NUDGES or errors[0] is None:
            return None
        wrong = errors[0].abs() > 1
        kept = torch.stack([each[wrong] for each in errors[1:] if each is not None])
        kept = kept / errors[0][wrong]
        return bool(kept.mean() < 0.5 and (kept < -0.1).float().mean() >= 0.1)

    def right(self, call: Call) -> Interval | None:
        if id(call) not in self._right:
            self._right[id(call)] = self._expected(call, call.inputs)
        return self._right[id(call)]

    def _errors(self, call: Call) -> Tensor | None:
        right = self._expected(call, call.inputs)
        if not right:
            return None
        error = call.outputs[self.name].double() - right.values.double()
        return (error.sign() * 2 if right.bounds is None else error / right.bounds).nan_to_num(0)

    def _expected(self, call: Call, inputs: object) -> Interval | None:
        got, expectation = call.outputs.get(self.name), self.op.expectations(inputs).get(self.name)
        found = expectation.estimate(got.dtype) if expectation and got is not None else None
        if got is None or not found or found.values.numel() != got.numel():
            return None
        return found.reshaped(tuple(got.shape))

    def _overflow(self) -> Explanation | None:
        """The wrong values are no numbers, and all are right once one input is far smaller."""
        first = self.calls[0]
        if first.outputs.get(self.name, torch.zeros(())).double().isfinite().all():
            return None
        if first.outputs[self.name].double()[whereabouts.wrong_of(first)].isfinite().any():
            return None
        for name, tensor in named_tensors(first.inputs).items():
            peak = float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0
            if tensor.is_floating_point() and peak > _LARGE:
                factor = 2.0 ** -math.ceil(math.log2(peak))
                smaller = self.diagnosis.call(edited(first.inputs, partial(_scaled, name, factor)))
                if smaller and not smaller.wrong:
                    detail = f"Here {name} reaches {peak:.3g}. The same pattern passes near 1."
                    return Explanation("overflow", "A value in the kernel overflows.", (detail,))
        return None

    def _left_at_zero(self) -> Explanation | None:
        """The same places are 0, whatever the values."""
        where = whereabouts.places(self.op, self.wrong)
        alike = [call for call in self.calls if call.alike]
        if len(alike) < 3 or not all(call.wrong for call in alike) or not where:
            return None
        lanes = any(noun.endswith("lane") for noun in where)
        headline = f"{self.name} is left at 0 in {', and in '.join(where.values())}."
        return Explanation("dropped-lanes" if lanes else "unwritten-output-zeros", headline)

    def _guesses(self) -> Iterator[Guess]:
        first = self.calls[0]
        got = first.outputs[self.name]
        dims = next((x.axes for x in self.op.results(first.inputs) if x.name == self.name), ())
        for words, slip in slips.wrong_indices(self.name, got.shape, [*nouns(dims, got.dim())]):
            yield Guess(words, partial(self._with_result, slip))
        if got.is_floating_point():
            yield from self._gain()
        else:
            for words, slip in slips.wrong_integers(self.name):
                yield Guess(words, partial(self._with_result, slip))
        tensors = named_tensors(first.inputs)
        for names in (*([name] for name in tensors), *_siblings(tensors)):
            tensor = tensors[names[0]]
            for words, slip in self._slips_of(names, tensor):
                if not torch.equal(slip(tensor).double(), tensor.double()):
                    parts = words.cause != "narrow-arithmetic"
                    yield Guess(words, partial(self._with_inputs, names, slip), parts)

    def _slips_of(self, names: Sequence[str], tensor: Tensor) -> Iterator[slips.Slip]:
        signature, first = getattr(self.op, "signature", None), names[0]
        dims = signature.tensors[first].dims if signature and first in signature.tensors else ()
        axes, name = [*nouns(dims, tensor.dim())], " and ".join(names)
        named = all(self.op.kernel.names(each, f"{each}_cache") for each in names)
        if len(names) > 1:  # one offset may serve them all
            yield from slips.wrong_indices(name, tensor.shape, axes) if named else ()
            return
        if tensor.is_floating_point():
            yield from slips.roundings(name)
        if named and tensor.dtype != torch.bool:
            yield from slips.wrong_indices(name, tensor.shape, axes)
            if not tensor.is_floating_point():
                yield from slips.wrong_integers(name)
            elif dims:
                yield from slips.lost_tails(name, tensor.shape, axes)
                yield from slips.wrong_factors(name)

    def _gain(self) -> Iterator[Guess]:
        call = max(self.wrong, key=lambda each: int(whereabouts.wrong_of(each).sum()))
        if not (right := self.right(call)):
            return
        wrong = whereabouts.wrong_of(call)
        got, values = (x.double()[wrong] for x in (call.outputs[self.name], right.values))
        if (gain := float((got @ values / (values @ values)).nan_to_num(0, 0, 0))) != 0:
            sentence = f"{self.name} is {times(gain)} what it should be."
            yield Guess(Explanation("output-gain", sentence), partial(self._times, gain), False)

    def _times(self, gain: float | Tensor, call: Call) -> Interval | None:
        right = self.right(call)
        if not right or right.bounds is None:
            return None
        return Interval(right.values * gain, right.bounds * torch.as_tensor(gain).abs())

    def _scaled_rows(self) -> list[Explanation]:
        """A row of a few lanes has some such factor by chance, and a rounding has a tiny one."""
        wide = [x for x in self.wrong if x.outputs[self.name].shape[-1:] >= (_FEWEST_WRONG,)]
        gains = [each for each in map(self._row_gains, wide) if each is not None]
        if not any((each - 1).abs().max() > _LEAST_GAIN for each in gains):
            return []

        def scaled(call: Call) -> Interval | None:
            gain = self._row_gains(call)
            return None if gain is None or (gain <= 0).any() else self._times(gain, call)

        sentence = (
            f"Rows of {self.name} are off by a factor each, as from a wrong or rounded divisor."
        )
        words = Explanation("output-gain-by-row", sentence)
        return self._survivors([Guess(words, scaled)], whole=True)

    def _row_gains(self, call: Call) -> Tensor | None:
        right = self.right(call)
        if not right or right.bounds is None:
            return None
        got, values = call.outputs[self.name].double(), right.values.double()
        gains = (got * values).sum(-1, keepdim=True) / values.square().sum(-1, keepdim=True)
        wrong = whereabouts.wrong_of(call) if call.wrong else torch.zeros_like(got).bool()
        return gains.nan_to_num(1, 1, 1).where(wrong.any(-1, keepdim=True), 1)

    def _with_result(self, slip: Callable[[Tensor], Tensor], call: Call) -> Interval | None:
        right = self.right(call)
        return right and Interval(*(x if x is None else slip(x) for x in right))  # type: ignore[arg-type]

    def _with_inputs(
        self, names: Sequence[str], slip: Callable[[Tensor], Tensor], call: Call
    ) -> Interval | None:
        try:
            inputs = edited(call.inputs, lambda each, x: slip(x) if each in names else x)
            return self._expected(call, inputs)
        except (UsageError, LookupError, ValueError, RuntimeError):
            return None

    def _survivors(self, guesses: Sequence[Guess], *, whole: bool) -> list[Explanation]:
        hypotheses = [Hypothesis(x.words, partial(self._fit, x, whole)) for x in guesses]
        return survivors(hypotheses, self.calls if whole else self.wrong)

    def _fit(self, guess: Guess, whole: bool, call: Call) -> Fit:
        if time.process_time() > self._deadline:
            raise Spent
        right, changed = self.right(call), guess.expected(call)
        if not right or not changed:
            return Fit.NO
        got = call.outputs[self.name].double()
        bounds = torch.zeros_like(got) if changed.bounds is None else changed.bounds
        judged = bounds.isfinite() & (True if whole else whereabouts.wrong_of(call))
        if call.wrong and (whereabouts.wrong_of(call) & ~judged).any():
            return Fit.NO
        parts = [x.double()[judged] for x in (got, changed.values, right.values, bounds)]
        return fit_within(*parts) if judged.any() else Fit.LOOSELY


def _siblings(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of floats that have one shape and dtype, such as the two LSEs of a merge."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            groups[tensor.shape, tensor.dtype].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _nudge(seed: int, name: str, x: Tensor) -> Tensor:
    return nudged(x, Stream(seed, name)) if x.is_floating_point() and x.dim() else x


def _scaled(which: str, factor: float, name: str, x: Tensor) -> Tensor:
    return (x.double() * factor).to(x.dtype) if name == which else x


def _one_of(found: Sequence[Explanation]) -> Explanation | None:
    causes = {each.cause for each in found}
    return agreed([each for each in found if _YIELDS_TO.get(each.cause) not in causes])
