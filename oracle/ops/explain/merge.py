"""Tested hypotheses of a wrong merge."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from oracle.core.explain import Call, Diagnosis, agreed, complaint, redeclared, survivors
from oracle.core.op import Explanation
from oracle.spec.case import Tensors

_FLOAT32_EXP = 80  # exp of anything smaller, times a value, is a normal float32


def wrong_merge(diagnosis: Diagnosis) -> Explanation | None:
    if not diagnosis.first:
        return None
    case = diagnosis.case
    plain = case.but(tokens=9, gap=3, probe="normal", exponents=(0, 0))
    calls = diagnosis.calls([case.but(seed=case.seed + 1)], [plain, plain.but(level=0, empty=())])
    return _base(diagnosis, calls) or _overflow(diagnosis, calls) or _weights(diagnosis, calls)


def _base(diagnosis: Diagnosis, calls: list[Call]) -> Explanation | None:
    base, name, line = (
        (math.e, "e", '"e"') if diagnosis.op.options.lse_base == 2 else (2.0, "2", "2")
    )
    other = redeclared(diagnosis.op, lse_base=base)
    if any(complaint(other, call.inputs, call.outputs) for call in calls):
        return None
    headline = f"The LSEs are taken to be in base {name}."
    return Explanation("lse-base", headline, remedy=f"lse_base={line}")


def _overflow(diagnosis: Diagnosis, calls: list[Call]) -> Explanation | None:
    """The wrong rows have LSEs beyond exp's range, and pass once they are shifted."""
    inputs, wrong = calls[0].inputs, diagnosis.violation.evidence["wrong"]
    a, b = _lses(inputs)
    top = torch.maximum(a, b).nan_to_num(neginf=0)
    if top[wrong.reshape(*top.shape, -1).any(-1)].abs().min() < _FLOAT32_EXP:
        return None
    shifted = diagnosis.call(inputs.having(lse_a=a - top, lse_b=b - top))
    if not shifted or shifted.wrong:
        return None
    detail = "The same states pass when the larger LSE is first subtracted from both."
    return Explanation("overflow", "The exponential of an LSE leaves float32's range.", (detail,))


def _weights(diagnosis: Diagnosis, calls: list[Call]) -> Explanation | None:
    """Hypotheses of `out` alone, or else of a right `out` beside a wrong `lse`."""
    outs = []
    for call in calls:
        out = {"out": call.outputs["out"]}
        outs.append(replace(call, outputs=out, violation=complaint(diagnosis.op, call.inputs, out)))
    if not any(call.wrong for call in outs):
        return Explanation("lse-value", "The output is right, and the LSE is not.")
    swapped = Explanation("misordered-weights", "Each side gets the other side's weight.")
    mean = Explanation("ignored-lse", "The sides are averaged, whatever their LSEs.")
    hypotheses = [diagnosis.changed(swapped, _swapped), diagnosis.changed(mean, _level)]
    return agreed(survivors(hypotheses, outs)) if outs[0].wrong else None


def _lses(states: Tensors) -> tuple[Tensor, Tensor]:
    return states.tensors["lse_a"], states.tensors["lse_b"]


def _swapped(states: Tensors) -> Tensors:
    a, b = _lses(states)
    return states.having(lse_a=b, lse_b=a)


def _level(states: Tensors) -> Tensors:
    a, b = (lse.where(lse.isinf(), 0) for lse in _lses(states))
    return states.having(lse_a=a, lse_b=b)
