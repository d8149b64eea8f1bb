"""Why a norm with a residual, a gate or groups is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import cast

import torch

from oracle.core.explain import Diagnosis, agreed, survivors
from oracle.core.op import Explanation
from oracle.ops.explain.norms import Bound, Guess, NormStudy, Side
from oracle.ops.fused_norm.case import FusedCase
from oracle.ops.fused_norm.op import FusedNorm
from oracle.spec.case import Tensors
from oracle.spec.explain import nudge, wrong_formula

Change = Callable[[Tensors], Tensors]

_LATE_SUMS: list[Guess] = [
    (
        Explanation("misordered-residual", "The mean of squares is that of x, not of the sum."),
        lambda r: r.norm((r.x - r.residual).square().mean(-1, keepdim=True)),
    ),
    (
        Explanation("misordered-residual", "The residual is added after the norm."),
        lambda r: r.norm(x=r.x - r.residual) + r.residual,
    ),
]


def wrong_fused_norm(plain_bound: Bound, diagnosis: Diagnosis) -> Explanation | None:
    op, case = cast(FusedNorm, diagnosis.op), diagnosis.case
    if not diagnosis.first:
        return None
    if diagnosis.violation.evidence["result"] != op.normed:
        return _wrong_sum(diagnosis, op.normed)
    if "gate" in case.given or case.group_size:
        return _wrong_step(diagnosis) or _overflow(diagnosis) or wrong_formula(op, diagnosis)

    def sides(inputs: Tensors) -> dict[str, Side]:
        given = inputs.tensors
        x = given["x"].double() + given.get("residual", 0)
        return {op.normed: Side(x, given["weight"], inputs.case.eps, given.get("residual"))}

    study = NormStudy(plain_bound, sides, nudge, guesses=_LATE_SUMS if case.fused else ())
    return (_wrong_step(diagnosis) if case.fused else None) or study(diagnosis)


def _wrong_step(diagnosis: Diagnosis) -> Explanation | None:
    """Many formulas fit a row of one lane, so they must foresee wider ones too."""
    case = diagnosis.case
    plain = case.but(seed=case.seed + 1, probe="normal", exponents=(0, 0))
    wide = plain.having(width=48, group_size=case.group_size and 16).but(exponents=(-3, 5))
    calls = diagnosis.calls([plain], [wide, wide.but(exponents=(-14, -6))])
    hypotheses = [diagnosis.changed(*each) for each in _mistakes(case)]
    return agreed(survivors(hypotheses, calls))


def _mistakes(case: FusedCase) -> Iterator[tuple[Explanation, Change]]:
    for name in case.given:
        yield Explanation(f"ignored-{name}", f"The norm ignores the {name}."), _without(name)
    if "gate" in case.given:
        order = "after the norm, not before" if case.gate_first else "before the norm, not after"
        words = Explanation("misordered-gate", f"The gate is applied {order} it.")
        yield words, _having(gate_first=not case.gate_first)
        other = "sigmoid" if case.activation == "silu" else "silu"
        words = Explanation("wrong-activation", f"The gate's activation is {other}.")
        yield words, _having(activation=other)
    if case.group_size:
        words = Explanation("ignored-group-size", "One norm is taken over the whole row.")
        yield words, _having(group_size=None)
        words = Explanation("misordered-weights", "Every group takes the first group's weights.")
        yield words, _first_weights
        words = Explanation("wrong-divisor", "A group's sum of squares is divided by the width.")
        yield words, _divided_by_width


def _having(**scalars: object) -> Change:
    return lambda inputs: Tensors(inputs.case.having(**scalars), inputs.tensors)


def _without(name: str) -> Change:
    def change(inputs: Tensors) -> Tensors:
        given = tuple(each for each in inputs.case.given if each != name)
        rest = {each: x for each, x in inputs.tensors.items() if each != name}
        return Tensors(inputs.case.but(given=given), rest)

    return change


def _first_weights(inputs: Tensors) -> Tensors:
    weight, lanes = inputs.tensors["weight"], inputs.case.group_size
    return inputs.having(weight=weight[:lanes].repeat(len(weight) // lanes))


def _divided_by_width(inputs: Tensors) -> Tensors:
    """With n groups, that is a norm with n times the eps and sqrt(n) times the weight."""
    weight, case = inputs.tensors["weight"], inputs.case
    groups = len(weight) // case.group_size
    scaled = inputs.having(weight=weight.double() * math.sqrt(groups))
    return _having(eps=case.eps * groups)(scaled)


def _overflow(diagnosis: Diagnosis) -> Explanation | None:
    """Large gates give NaN or infinity, and small ones are right."""
    evidence, case = diagnosis.violation.evidence, diagnosis.case
    if evidence["outputs"][evidence["result"]][evidence["wrong"]].isfinite().any():
        return None
    if not case.large_gates or not diagnosis.passes(case.but(large_gates=False)):
        return None
    detail = f"Gates reach {float(diagnosis.inputs.tensors['gate'].abs().max()):.3g}."
    return Explanation("overflow", "The gate's activation overflows.", (detail,))


def _wrong_sum(diagnosis: Diagnosis, normed: str) -> Explanation | None:
    """The norm is right, and in the place of x + residual stands a copy of something else."""
    case = diagnosis.case
    calls = diagnosis.calls([case.but(seed=case.seed + 1, probe="normal", exponents=(0, 0))])
    copies = {
        "x alone": [call.inputs.tensors["x"] for call in calls],
        "the norm's result": [call.outputs[normed] for call in calls],
    }
    sums = [call.outputs[diagnosis.violation.evidence["result"]] for call in calls]
    for words, tensors in copies.items():
        if all(map(torch.equal, sums, tensors)):
            return Explanation("wrong-residual", f"The new residual is {words}, not the sum.")
    return None
