"""Tested accounts of a wrong RMS norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.core.bench import Bench
from oracle.core.explain import (
    Account,
    Call,
    Fit,
    Inquiry,
    agreed,
    fit_within,
    investigate,
    narrow_arithmetic,
    nudged,
    stray_write,
    survivors,
    unwritten,
)
from oracle.core.formats import Precision, as_float32
from oracle.core.op import Explanation, Op
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.ops.qk_norm.bound import judge_norm, norm_bound
from oracle.ops.qk_norm.case import Norm, NormCase

_MOST_TOKENS = 64
_USUAL_EPS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12, 2.0**-23)


class Operands(NamedTuple):
    """A result [tokens, heads, head] and its inputs. A lone norm is its own other."""

    got: Tensor
    x: Tensor
    weight: Tensor
    eps: float
    other_weight: Tensor
    other_eps: float


@dataclass(frozen=True)
class Rows:
    """Some tokens of q or of k, in float64, with what the other of the two was given."""

    got: Tensor
    x: Tensor
    weight: Tensor
    eps: float
    offset: float
    other_weight: Tensor
    other_eps: float
    judged: Tensor  # [tokens, heads]: the wrong rows, if there are any
    precision: Precision
    wrong: bool
    alike: bool

    @property
    def squares(self) -> Tensor:
        return self.x.square().mean(-1, keepdim=True)

    def norm(self, squares: Tensor | None = None, **changes: Any) -> Tensor:
        """The reference, with another mean of squares or with other fields."""
        r = replace(self, **changes)
        return (
            r.x
            * ((r.squares if squares is None else squares) + r.eps).rsqrt()
            * (r.weight + r.offset)
        )

    def bound(self, y: Tensor) -> Tensor:
        return norm_bound(self.x, y, self.weight + self.offset, self.eps, self.precision)

    def fit(self, changed: Tensor) -> Fit:
        right = self.norm()
        bound = self.bound(torch.fmax(right.abs(), changed.nan_to_num(0, 0, 0).abs()))
        got, changed = (x.masked_fill(~x.isfinite(), math.inf) for x in (self.got, changed))
        return fit_within(*(x[self.judged] for x in (got, changed, right, bound)))


Hypothesis = tuple[Explanation, Callable[[Rows], Tensor]]


def explain(op: Op, violation: Violation, bench: Bench | None) -> Explanation | None:
    return investigate(op, violation, bench, stray_write, unwritten, _values)


def _values(inquiry: Inquiry) -> Explanation | None:
    name = inquiry.violation.evidence.get("result")

    def operands(call: Call) -> Operands:
        norm, case = call.inputs, call.inputs.case
        q = norm.q_weight, case.eps
        k = norm.k_weight, case.eps if case.k_eps is None else case.k_eps
        own, other = (q, k) if name == "q" else (k, q)
        return Operands(call.outputs[str(name)], getattr(norm, str(name)), *own, *other)

    return wrong_rows(inquiry, str(name), operands, _nudge) if name in ("q", "k") else None


def wrong_rows(
    inquiry: Inquiry,
    name: str,
    operands: Callable[[Call], Operands],
    nudge: Callable[[Any, Stream], Any],
) -> Explanation | None:
    """Why the result `name` is wrong, for any norm whose cases are `NormCase`s."""
    if not inquiry.first:
        return None
    op, case = inquiry.op, inquiry.case
    calls = inquiry.calls(_other_values(case), _other_arguments(op, case))
    exhibits = [_rows(op, call, operands(call)) for call in calls]
    hypotheses = [*_eps(op, name), *_weights(op, name), *_sums(case.head_size)]
    if rivals := survivors([_account(*each) for each in hypotheses], exhibits):
        return agreed(rivals)

    def errors(call: Call) -> Tensor:
        rows = _rows(op, call, operands(call), only_wrong=False)
        return (rows.got - rows.norm()) / rows.bound(rows.norm())

    return _overflow(inquiry, exhibits[0]) or narrow_arithmetic(inquiry, calls, nudge, errors)


def _account(explanation: Explanation, change: Callable[[Rows], Tensor]) -> Account[Rows]:
    return Account(explanation, lambda rows: rows.fit(change(rows)))


def _rows(op: Op, call: Call, operands: Operands, *, only_wrong: bool = True) -> Rows:
    """The op's judge stops at the first wrong result, so this one is judged here."""
    case, (got, x, weight, eps, other_weight, other_eps) = call.inputs.case, operands
    offset, precision = op.options.weight_offset, op.precision(case.dtype)
    judged, wrong = torch.ones(got.shape[:2], dtype=torch.bool), False
    try:
        judge_norm("", got, x, weight, eps=eps, weight_offset=offset, precision=precision)
    except Violation as violation:
        judged, wrong = violation.evidence["wrong"].any(2) if only_wrong else judged, True
    tokens = judged.any(1).nonzero()[:_MOST_TOKENS, 0]
    return Rows(
        got=got[tokens].double(),
        x=x[tokens].double(),
        weight=weight.double(),
        eps=eps,
        offset=offset,
        other_weight=other_weight.double(),
        other_eps=other_eps,
        judged=judged[tokens],
        precision=precision,
        wrong=wrong,
        alike=call.alike,
    )


def _other_values(case: NormCase) -> Iterator[NormCase]:
    """The same sizes again, ordinary ones, and those at which eps matters."""
    yield case.but(seed=case.seed + 1)
    for step, probe in enumerate(("normal", "offset", "spike", "constant"), 2):
        yield case.but(seed=case.seed + step, probe=probe, exponents=(0, 0))
    for eps in {case.eps, case.k_eps or case.eps} - {0}:
        yield case.but(probe="normal", exponents=_near(eps**0.5))
        yield case.but(probe="normal", exponents=_near(eps / 4))


def _other_arguments(op: Op, case: NormCase) -> Iterator[NormCase]:
    named = op.named_features()
    for eps, k_eps in ((3e-3, 2e-4), (3e-7, 4e-5)):
        other = case.but(tokens=case.tokens + 3, probe="normal")
        other = other.but(eps=as_float32(eps)) if "eps" in named else other
        other = other.but(k_eps=as_float32(k_eps)) if "k_eps" in named else other
        yield other.but(exponents=_near(other.eps**0.5))
        yield other.but(exponents=_near(other.eps / 4))


def _near(size: float) -> tuple[int, int]:
    exponent = round(math.log2(size or 1))
    return exponent - 1, exponent + 1


def _eps(op: Op, name: str) -> Iterator[Hypothesis]:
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


def _weights(op: Op, name: str) -> Iterator[Hypothesis]:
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


def _sums(width: int) -> Iterator[Hypothesis]:
    def centred(r: Rows) -> Tensor:
        return r.x - r.x.mean(-1, keepdim=True)

    def partial(lanes: int, divisor: int) -> Callable[[Rows], Tensor]:
        return lambda r: r.norm(r.x[..., :lanes].square().sum(-1, keepdim=True) / divisor)

    yield Explanation("centring", "The mean is subtracted."), lambda r: r.norm(x=centred(r))
    words = Explanation("centring", "The variance stands in for the mean of squares.")
    yield words, lambda r: r.norm(centred(r).square().mean(-1, keepdim=True))
    words = Explanation("norm-across-heads", "One norm is taken over all heads of a token.")
    yield words, lambda r: r.norm(r.squares.mean(1, keepdim=True))
    padded = {1 << (width - 1).bit_length(), *(-(-width // n) * n for n in (32, 64, 128))}
    for divisor in sorted({1, width - 1, width + 1, 64, 128, *padded} - {0, width}):
        headline = f"The sum of squares is divided by {divisor}, not by {width}."
        yield Explanation("wrong-divisor", headline), partial(width, divisor)
    tiles, powers = (16, 32, 64, 128), [2**n for n in range(4, width.bit_length())]
    for lanes in sorted({width - 1, width // 2, *powers, *(width // n * n for n in tiles)}):
        words = Explanation("dropped-lanes", f"The sum of squares stops after lane {lanes - 1}.")
        if 0 < lanes < width:
            yield from ((words, partial(lanes, divisor)) for divisor in (width, lanes))


def _overflow(inquiry: Inquiry, rows: Rows) -> Explanation | None:
    """Rows come out as if their squares had left a range, and the same at size 1 are right."""
    if not inquiry.passes(inquiry.case.but(exponents=(0, 0))):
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


def _nudge(norm: Norm, stream: Stream) -> Norm:
    return replace(norm, q=nudged(norm.q, stream), k=nudged(norm.k, stream))
