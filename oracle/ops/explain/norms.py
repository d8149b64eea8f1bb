"""Tested hypotheses of a wrong RMS norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, cast

import torch
from torch import Tensor

from oracle.core.case import Case
from oracle.core.expectations import Within
from oracle.core.explain import (
    Call,
    Diagnosis,
    Fit,
    Hypothesis,
    agreed,
    fit_within,
    narrow_arithmetic,
    survivors,
)
from oracle.core.formats import Precision, as_float32
from oracle.core.op import Explanation, Inputs, Op
from oracle.core.stream import Stream
from oracle.core.violation import Violation

Bound = Callable[[Tensor, Tensor, float, float, Tensor, Precision], Tensor]

_MOST_TOKENS = 64
_USUAL_EPS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12, 2.0**-23)


@dataclass(frozen=True)
class Rows:
    """Some tokens of a result, [tokens, heads, head], with what the other of q and k was given."""

    got: Tensor
    x: Tensor
    weight: Tensor
    eps: float
    offset: float
    residual: Tensor  # the part of x that was added to it
    other_weight: Tensor
    other_eps: float
    judged: Tensor  # [tokens, heads]: the wrong rows, if there are any
    bound: Callable[[Tensor], Tensor]  # for results of these sizes
    finish: Callable[[Tensor], Tensor]
    wrong: bool
    alike: bool

    @property
    def squares(self) -> Tensor:
        return self.x.square().mean(-1, keepdim=True)

    def norm(self, squares: Tensor | None = None, **changes: Tensor | float) -> Tensor:
        """The reference, with another mean of squares or with other fields."""
        r = replace(self, **changes)  # type: ignore[arg-type]
        rho = ((r.squares if squares is None else squares) + r.eps).rsqrt()
        return self.finish(r.x * rho * (r.weight + r.offset))

    def fit(self, changed: Tensor) -> Fit:
        right = self.norm()
        bound = self.bound(torch.fmax(right.abs(), changed.nan_to_num(0, 0, 0).abs()))
        got, changed = (x.masked_fill(~x.isfinite(), math.inf) for x in (self.got, changed))
        return fit_within(*(x[self.judged] for x in (got, changed, right, bound)))


Guess = tuple[Explanation, Callable[[Rows], Tensor]]


class Side(NamedTuple):
    """What one result is the norm of."""

    x: Tensor
    weight: Tensor
    eps: float
    residual: Tensor | None = None  # a part of x


@dataclass(frozen=True)
class NormStudy(Generic[Inputs]):
    """Why a norm is wrong. An op says how to read a call's inputs, and what follows the norm."""

    bound: Bound
    sides: Callable[[Inputs], Mapping[str, Side]]  # by the name of the result
    nudge: Callable[[Inputs, Stream], Inputs]
    finish: Callable[[Inputs, Tensor, Tensor], Tensor] = lambda inputs, tokens, y: y
    guesses: Sequence[Guess] = ()  # beyond those of any norm

    def __call__(self, diagnosis: Diagnosis) -> Explanation | None:
        op, case = diagnosis.op, diagnosis.case
        name = diagnosis.violation.evidence.get("result", "")
        if not diagnosis.first or name not in self.sides(diagnosis.inputs):
            return None
        calls = diagnosis.calls(_other_values(case), _other_arguments(op, case))
        observations = [self._rows(op, call, name) for call in calls]
        hypotheses = [*self.guesses, *_eps(op, name), *_weights(op, name), *_sums(case.head_size)]
        if mistakes := survivors([_hypothesis(*each) for each in hypotheses], observations):
            return in_k_alone(agreed(mistakes), calls)

        def errors(call: Call) -> Tensor:
            rows = self._rows(op, call, name, only_wrong=False)
            return (rows.got - rows.norm()) / rows.bound(rows.norm())

        return _overflow(diagnosis, observations[0]) or narrow_arithmetic(
            diagnosis, calls, self.nudge, errors
        )

    def _rows(self, op: Op, call: Call, name: str, *, only_wrong: bool = True) -> Rows:
        """The op's judge stops at the first wrong result, so this one is judged here."""
        sides, expected = self.sides(call.inputs), cast(Within, op.expectations(call.inputs)[name])
        x, weight, eps, residual = sides[name]
        other = sides[{"q": "k", "k": "q"}.get(name, name)]  # a lone norm is its own other
        parts = call.outputs[name], x, expected.values, expected.bounds
        got, x, right, bounds = (each if each.dim() == 3 else each[:, None] for each in parts)
        judged, wrong = torch.ones(got.shape[:2], dtype=torch.bool), False
        try:
            expected.check(name, call.outputs)
        except Violation as violation:
            rows = violation.evidence["wrong"].reshape(got.shape).any(2)
            judged, wrong = rows if only_wrong else judged, True
        tokens = judged.any(1).nonzero()[:_MOST_TOKENS, 0]
        own = x[tokens].double(), weight.double(), eps, op.options.weight_offset
        precision = op.precision(call.inputs.case.dtype)
        beyond_the_norm = bounds[tokens] - self.bound(*own, right[tokens], precision)

        def bound(y: Tensor) -> Tensor:
            return self.bound(*own, y, precision) + beyond_the_norm.nan_to_num(0)

        finish = functools.partial(self.finish, call.inputs, tokens)
        added = torch.zeros(()) if residual is None else residual[tokens, None]
        facts = *own, added, other.weight.double(), other.eps, judged[tokens], bound, finish
        return Rows(got[tokens].double(), *facts, wrong, call.alike)


def in_k_alone(found: Explanation | None, calls: Sequence[Call]) -> Explanation | None:
    """q is judged before k. If it is always right, no declaration for both settles the finding."""
    results = {call.violation.evidence.get("result") for call in calls if call.violation}
    if not found or results != {"k"}:
        return found
    return found._replace(details=(*found.details, "That is in k alone: q is right."), remedy=None)


def _hypothesis(explanation: Explanation, change: Callable[[Rows], Tensor]) -> Hypothesis[Rows]:
    return Hypothesis(explanation, lambda rows: rows.fit(change(rows)))


def _other_values(case: Case) -> Iterator[Case]:
    """The same sizes again, ordinary ones, and those at which eps matters."""
    yield case.but(seed=case.seed + 1)
    for step, probe in enumerate(("normal", "offset", "spike", "constant"), 2):
        yield case.but(seed=case.seed + step, probe=probe, exponents=(0, 0))
    for eps in filter(None, dict.fromkeys(map(vars(case).get, ("eps", "k_eps")))):
        yield case.but(probe="normal", exponents=_near(eps**0.5))
        yield case.but(probe="normal", exponents=_near(eps / 4))


def _other_arguments(op: Op, case: Case) -> Iterator[Case]:
    """More tokens and other values of eps. Many formulas fit a row of one lane, so wider too."""
    fields = vars(case)
    for values in ({"eps": 3e-3, "k_eps": 2e-4}, {"eps": 3e-7, "k_eps": 4e-5}):
        named = {name: as_float32(x) for name, x in values.items() if op.kernel.names(name)}
        other = case.but(tokens=fields["tokens"] + 3, probe="normal", **named)
        eps = vars(other)["eps"]
        yield from (other.but(exponents=_near(size)) for size in (eps**0.5, eps / 4))
    if fields["head_size"] < 4:
        yield case.but(head_size=20, probe="offset", exponents=(0, 0))


def _near(size: float) -> tuple[int, int]:
    exponent = round(math.log2(size or 1))
    return exponent - 1, exponent + 1


def _eps(op: Op, name: str) -> Iterator[Guess]:
    yield Explanation("ignored-eps", "eps is not added."), lambda r: r.norm(eps=0.0)
    for eps in _USUAL_EPS:
        if op.kernel.names("eps"):
            words = Explanation("ignored-eps", f"eps is ignored: the kernel uses {eps:.3g}.")
        else:
            words = Explanation(
                "ignored-eps", f"The kernel's eps is {eps:.3g}.", (), f"eps={eps!r}"
            )
        yield words, lambda r, eps=eps: r.norm(eps=eps)  # type: ignore[misc]
    if name == "k":
        words = Explanation("ignored-k-eps", "k_eps is ignored: K is normalised with eps.")
    else:
        words = Explanation("misordered-eps", "Q is normalised with k_eps.")
    yield words, lambda r: r.norm(eps=r.other_eps)
    changes: dict[str, Callable[[Rows], Tensor]] = {
        "eps is added outside the root.": lambda r: r.norm(
            (r.squares.sqrt() + r.eps) ** 2, eps=0.0
        ),
        "eps is added to the sum, not to the mean.": lambda r: r.norm(eps=r.eps / r.x.shape[-1]),
        "eps is a floor, and is not added.": lambda r: r.norm(r.squares.clamp(min=r.eps), eps=0.0),
        "eps is a floor under the root.": lambda r: r.norm(r.squares.clamp(min=r.eps**2), eps=0.0),
    }
    yield from ((Explanation("misordered-eps", words), each) for words, each in changes.items())


def _weights(op: Op, name: str) -> Iterator[Guess]:
    words = Explanation("ignored-weight", f"The weight is not applied to {name}.")
    yield words, lambda r: r.norm(weight=torch.ones_like(r.weight), offset=0.0)
    words = Explanation("misordered-weights", f"{name} is multiplied by the other's weight.")
    yield words, lambda r: r.norm(weight=r.other_weight)
    words = Explanation("misordered-weights", "The weight is applied before the norm.")
    yield words, lambda r: r.norm(x=r.x * (r.weight + r.offset), weight=torch.ones(1), offset=0.0)
    offset = 0 if op.options.weight_offset else 1
    headline = f"The kernel multiplies by {'1 + weight' if offset else 'the weight alone'}."
    words = Explanation("ignored-weight-offset", headline, (), f"weight_offset={offset}")
    yield words, lambda r: r.norm(offset=offset)


def _sums(width: int) -> Iterator[Guess]:
    def centred(r: Rows) -> Tensor:
        return r.x - r.x.mean(-1, keepdim=True)

    def partial(lanes: int, divisor: int) -> Callable[[Rows], Tensor]:
        return lambda r: r.norm(r.x[..., :lanes].square().sum(-1, keepdim=True) / divisor)

    def divided(which: int) -> Callable[[Rows], Tensor]:
        return lambda r: r.norm(r.squares * r.x.shape[-1] / _divisors(r.x.shape[-1])[which])

    yield Explanation("centring", "The mean is subtracted."), lambda r: r.norm(x=centred(r))
    words = Explanation("centring", "The variance stands in for the mean of squares.")
    yield words, lambda r: r.norm(centred(r).square().mean(-1, keepdim=True))
    words = Explanation("norm-across-heads", "One norm is taken over all heads of a token.")
    yield words, lambda r: r.norm(r.squares.mean(1, keepdim=True))
    for which, divisor in enumerate(_divisors(width)):
        headline = f"The sum of squares is divided by {divisor}, not by {width}."
        if divisor not in (0, width):
            yield Explanation("wrong-divisor", headline), divided(which)
    tiles, powers = (16, 32, 64, 128), [2**n for n in range(4, width.bit_length())]
    for lanes in sorted({width - 1, width // 2, *powers, *(width // n * n for n in tiles)}):
        words = Explanation("dropped-lanes", _lost_lanes(lanes, width))
        if 0 < lanes < width:
            yield from ((words, partial(lanes, divisor)) for divisor in (width, lanes))


def _divisors(width: int) -> list[int]:
    """What a kernel may take for a row's width."""
    padded = 1 << (width - 1).bit_length(), *(-(-width // n) * n for n in (32, 64, 128, 1024))
    return [width - 1, width + 1, *padded, 1, 64, 128]


def _lost_lanes(kept: int, width: int) -> str:
    """Only this width is tested, and wider rows may lose other lanes."""
    lanes = f"lanes {kept}..{width - 1}" if kept < width - 1 else "the last lane"
    return f"The sum of squares leaves out {lanes} of {width}."


def _overflow(diagnosis: Diagnosis, rows: Rows) -> Explanation | None:
    """Rows come out as if their squares had left a range, and the same at size 1 are right."""
    if not diagnosis.passes(diagnosis.case.but(exponents=(0, 0))):
        return None
    halves = rows.x.square().half().double().mean(-1, keepdim=True)
    largest = float(rows.x[rows.judged].abs().max())
    got = rows.got[rows.judged]
    if rows.fit(rows.norm(halves)) == Fit.CLOSELY:
        headline = f"The squares {'over' if largest > 1 else 'under'}flow float16."
    elif largest > 1 and not got.nan_to_num(0, 0, 0).any():
        headline = "The sum of squares overflows."
    else:
        return None
    return Explanation("overflow", headline, (f"Values reach {largest:.3g}; near 1 they pass.",))
