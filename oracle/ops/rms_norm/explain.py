"""Tested accounts of a wrong norm."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oracle.core.explain import Account, Call, Fit, Inquiry, agreed, fit_within, survivors
from oracle.core.op import Explanation
from oracle.ops.qk_norm.bound import norm_bound
from oracle.reference.norm import rms_norm
from oracle.reference.page_maths import next_power_of_2

Formula = Callable[[Tensor, Tensor, float], Tensor]  # of x, the weight with its offset, and eps


def wrong_norm(inquiry: Inquiry) -> Explanation | None:
    if not inquiry.first:
        return None
    case = inquiry.case
    tiny = case.but(tokens=9, probe="normal", exponents=(-14, 0))
    # Many accounts fit a row of one element: they must foresee a wider one too.
    alike = [case.but(seed=case.seed + 1), tiny, tiny.but(head_size=20, probe="offset")]
    calls = inquiry.calls(alike, [tiny.but(eps=2.0**-10)])
    accounts = [_account(inquiry, *rival) for rival in _rivals(inquiry)]
    return agreed(survivors(accounts, calls))


def _rivals(inquiry: Inquiry) -> Iterator[tuple[Explanation, Formula]]:
    op, declared = inquiry.op, inquiry.op.options.weight_offset
    for eps in (0, 1e-6, 1e-5, 1e-8, 1e-12):
        headline = f"The kernel uses an eps of {eps:g}." if eps else "The kernel adds no eps."
        remedy = f"eps={eps:g}" if eps and not op.kernel.names("eps") else None
        yield Explanation("ignored-eps", headline, remedy=remedy), _with(eps=eps)
    offset = 0 if declared else 1
    headline = f"The rows are multiplied by {'1 + ' * offset}the weight."
    shifted = Explanation("ignored-weight-offset", headline, remedy=f"weight_offset={offset}")
    yield shifted, _with(shift=offset - declared)
    yield (
        Explanation("ignored-weight", "The weight is not applied."),
        lambda x, w, eps: rms_norm(x, torch.ones_like(w), eps=eps),
    )
    yield (
        Explanation("misordered-eps", "The kernel adds eps outside the root."),
        lambda x, w, eps: x / (x.square().mean(-1, keepdim=True).sqrt() + eps) * w,
    )
    yield (
        Explanation("centring", "The mean of each row is subtracted first."),
        lambda x, w, eps: rms_norm(x - x.mean(-1, keepdim=True), w, eps=eps),
    )
    divisors = {"the next power of two": next_power_of_2, "the width less 1": lambda n: n - 1}
    for phrase, divisor in divisors.items():
        headline = f"The sum of squares is divided by {phrase}."
        yield Explanation("wrong-divisor", headline), _with(divisor=divisor)


def _with(
    eps: float | None = None, shift: float = 0, divisor: Callable[[int], int] = int
) -> Formula:
    def formula(x: Tensor, weight: Tensor, given: float) -> Tensor:
        mean = x.square().sum(-1, keepdim=True) / divisor(x.shape[-1])
        return x * (mean + (given if eps is None else eps)).rsqrt() * (weight + shift)

    return formula


def _account(inquiry: Inquiry, explanation: Explanation, formula: Formula) -> Account[Call]:
    def fit(call: Call) -> Fit:
        case, x = call.inputs.case, call.inputs.x.double()
        weight = call.inputs.weight.double() + inquiry.op.options.weight_offset
        changed, right = formula(x, weight, case.eps), rms_norm(x, weight, eps=case.eps)
        bound = norm_bound(x, changed, weight, case.eps, inquiry.op.precision(case.dtype))
        return fit_within(call.outputs["out"], changed, right, bound)

    return Account(explanation, fit)
