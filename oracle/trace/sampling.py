"""Judges a sampler by the distribution that its reference hands to `torch.multinomial`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.op import Law
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.op import DefinedOp
from oracle.trace.programs import Reference, Values, named

_SLACK = 2.0**-10  # by which a threshold may be missed: float32 sums of a vocabulary drift
_DRAWS = 256
_SURPRISE = 25  # a right sampler's count is this unlikely with a probability under 2 e^-25
_SHARES = (0.4, 0.3, 0.2, 0.1)  # their running sums are far from every threshold that is drawn
_THRESHOLDS = {"top_k": 3, "top_p": 0.8, "min_p": 0.3}


def applies(reference: Reference) -> bool:
    definition = reference.definition
    draws = "multinomial" in definition.reference
    if draws or "samples" in definition.outputs:
        require(draws, "its result is a random sample, and its reference gives no distribution")
        first, results = next(iter(definition.inputs)), list(definition.outputs.values())
        rows = definition.shape(first)[:-1]
        fits = len(rows) == 1 and [each.shape for each in results] == [rows]
        require(fits, "a random result can be judged only if it is one token for each row")
        require(not definition.axes[rows[0]], "a sampler's rows must be a variable axis")
    return draws


class _Likeliest(TorchFunctionMode):
    """Answers each draw with its likeliest token, and keeps the weights."""

    weights: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__name__", "") != "multinomial":
            return func(*args, **(kwargs or {}))
        self.weights = args[0].flatten()
        return args[0].argmax(-1, keepdim=True)


def likeliest(reference: Reference, values: Values) -> list[Tensor]:
    with _Likeliest():
        return reference(values)


def _row(reference: Reference, values: Values, row: int) -> dict[str, Any]:
    shape = reference.definition.shape
    rows = shape(next(iter(values)))[:1]
    return {x: y[row : row + 1] if shape(x)[:1] == rows else y for x, y in values.items()}


def distribution(reference: Reference, row: Values) -> Tensor:
    """The chance of each token, for a batch of one row."""
    scores = next(iter(row.values()))[0]
    with _Likeliest() as draw:
        token = int(reference(row)[0])
    if draw.weights is None:
        return (torch.arange(len(scores)) == token).double()
    weights = draw.weights.double()
    if len(weights) != len(scores) or not _in_order(weights, scores):  # it draws from a sorted list
        ranked = weights.sort(descending=True).values
        order = scores.argsort(descending=True, stable=True)[: len(weights)]
        weights = weights.new_zeros(len(scores)).index_put((order,), ranked)
    return weights / weights.sum()


def _in_order(weights: Tensor, scores: Tensor) -> bool:
    """Whether no token has more weight than one with a higher score."""
    by_weight = weights.argsort(stable=True)
    return bool((weights[by_weight][scores[by_weight].argsort(stable=True)].diff() >= 0).all())


def predicate(reference: Reference, arguments: Sequence[str]) -> Callable[..., Tensor]:
    def can_be_drawn(got: Sequence[Tensor], **values: Any) -> Tensor:
        """A token that ties with one that the reference can draw is right too."""
        loose = {"top_p": 1 + _SLACK, "min_p": 1 - _SLACK}
        values = {x: values[x] * loose[x] if x in loose else values[x] for x in arguments}
        found, last, least = [], None, math.inf
        for index, token in enumerate(got[0].tolist()):
            row = _row(reference, values, index)
            scores = next(iter(row.values()))[0]
            if not (last and all(torch.as_tensor(row[x] == last[x]).all() for x in row)):
                last, least = row, float(scores[distribution(reference, row) > 0].min())
            found.append(0 <= token < len(scores) and float(scores[token]) >= least - _tie(least))
        return torch.tensor(found)

    return named(can_be_drawn, "can_be_drawn", ["got", *arguments])


def _tie(score: float) -> float:
    """A search for a threshold in float32 cannot tell scores apart that are this close."""
    return abs(score) * 2.0**-20


class Sampler(DefinedOp[DefinedCase]):
    trace_reference: ClassVar[Reference]

    def laws(self) -> Sequence[Law]:
        return [Law("tokens come as often as they should", self._frequencies, 3)]

    def _frequencies(self, caller: Caller, case: DefinedCase) -> None:
        """Many equal rows, in which four tokens have all the weight."""
        inputs, reference = self._equal_rows(case), self.trace_reference
        named = self.named(inputs)
        values = {name: named[name] for name in self.signature.parameters}
        chances = distribution(reference, _row(reference, values, 0))
        (tokens,) = caller.call(inputs).values()
        for token in chances.topk(min(len(_SHARES), len(chances))).indices.tolist():
            count, chance = int((tokens == token).sum()), float(chances[token])
            uncertain = 1e-6 < chance < 1 - 1e-6
            if uncertain and _DRAWS * _divergence(count / _DRAWS, chance) > _SURPRISE:
                facts = (
                    f"In {_DRAWS} equal rows, token {token} has the probability {chance:.2f},"
                    f" and the kernel drew it {count} times."
                )
                raise Violation("wrong value", facts, symptom="wrong-distribution")

    def _equal_rows(self, case: DefinedCase) -> Tensors[DefinedCase]:
        first, shape = next(iter(self.signature.tensors.items()))
        rows = shape.axes[0]
        one = self.build(case.having(**{rows: 1})).tensors
        scores = torch.zeros(one[first].shape)
        places = Stream(case.seed, "tokens").permutation(scores.shape[1])[: len(_SHARES)]
        scores[0, places] = torch.tensor(_SHARES[: len(places)])
        scores /= scores.sum()
        row = {x: torch.full_like(y, _THRESHOLDS[x]) for x, y in one.items() if x in _THRESHOLDS}
        row[first] = (scores if "prob" in first else scores.log().clamp(min=-50)).to(
            one[first].dtype
        )
        many = case.having(**{rows: _DRAWS})
        tensors = {
            name: x.expand(self.signature.tensors[name].at(many.sizes)).contiguous()
            for name, x in (one | row).items()
        }
        return Tensors(many, tensors)


def _divergence(share: float, chance: float) -> float:
    """Kullback and Leibler's, which bounds the tails of a binomial count as e^(-n divergence)."""
    pairs = ((share, chance), (1 - share, 1 - chance))
    return sum(x * math.log(x / y) for x, y in pairs if x)
