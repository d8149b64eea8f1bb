"""Tested hypotheses of a wrong merge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from oracle.core.compare import shares
from oracle.core.explain import Call, Diagnosis, agreed, complaint, redeclared, survivors
from oracle.core.op import Explanation
from oracle.spec.case import Tensors

_MANY_BOUNDS = 8
_FLOAT32_EXP = 80  # exp of anything smaller, times a value, is a normal float32


def wrong_merge(diagnosis: Diagnosis) -> Explanation | None:
    if not diagnosis.first:
        return None
    case = diagnosis.case
    plain = case.but(tokens=9, gap=3, probe="normal", exponents=(0, 0))
    full = plain.but(level=0, empty=type(case.empty)())
    apart = full.but(gap=16, exponents=(-6, 6))  # so that a light part shows
    calls = diagnosis.calls([case.but(seed=case.seed + 1)], [plain, full, apart])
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
    lses = _lses(inputs)
    top = lses.masked_fill(~lses.isfinite(), -math.inf).amax(0).nan_to_num(neginf=0)
    if top[wrong.reshape(*top.shape, -1).any(-1)].abs().min() < _FLOAT32_EXP:
        return None
    shifted = diagnosis.call(_having(inputs, lses - top))
    if not shifted or shifted.wrong:
        return None
    detail = "The same states pass when the largest LSE is first subtracted from each."
    return Explanation("overflow", "The exponential of an LSE leaves float32's range.", (detail,))


def _weights(diagnosis: Diagnosis, calls: list[Call]) -> Explanation | None:
    """Hypotheses of `out` alone, or else of a right `out` beside a wrong `lse`."""
    outs = []
    for call in calls:
        out = {"out": call.outputs["out"]}
        outs.append(replace(call, outputs=out, violation=complaint(diagnosis.op, call.inputs, out)))
    if not any(call.wrong for call in outs):
        words = Explanation("lse-value", "The output is right, and the LSE is not.")
        return words if any(map(_far_off, calls)) else None
    hypotheses = [diagnosis.changed(*each) for each in _mistakes(calls[0].inputs)]
    return agreed(survivors(hypotheses, outs))


def _far_off(call: Call) -> bool:
    """A small error of the LSE may come from a weight that is too small to show in the output."""
    evidence = call.violation.evidence if call.violation else {}
    if "comparison" not in evidence:
        return False
    return bool(shares(*evidence["comparison"])[evidence["wrong"]].max() > _MANY_BOUNDS)


def _mistakes(states: Tensors) -> Iterator[tuple[Explanation, Callable[[Tensors], Tensors]]]:
    many, parts = "lses" in states.tensors, len(_lses(states))
    swap = "The weights are reversed." if many else "Each side gets the other side's weight."
    yield Explanation("misordered-weights", swap), lambda x: _having(x, _lses(x).flip(0))
    mean = f"The {'parts' if many else 'sides'} are averaged, whatever their LSEs."
    yield Explanation("ignored-lse", mean), _level
    if many:
        yield Explanation("missed-part", "Parts after an empty one are left out."), _until_empty
    for kept in range(1, parts) if many else ():
        if kept in (parts - 1, 1 << kept.bit_length() - 1):
            words = Explanation("missed-part", f"Parts from number {kept} on are left out.")
            yield words, partial(_first_parts, kept)


def _lses(states: Tensors) -> Tensor:
    """[parts, tokens, heads], for either op."""
    given = states.tensors
    return given["lses"] if "lses" in given else torch.stack([given["lse_a"], given["lse_b"]])


def _having(states: Tensors, lses: Tensor) -> Tensors:
    many = "lses" in states.tensors
    return states.having(lses=lses) if many else states.having(lse_a=lses[0], lse_b=lses[1])


def _level(states: Tensors) -> Tensors:
    lses = _lses(states)
    return _having(states, lses.masked_fill(lses.isfinite(), 0))


def _until_empty(states: Tensors) -> Tensors:
    lses = _lses(states)
    return _having(states, lses.masked_fill((~lses.isfinite()).cumsum(0) > 0, -math.inf))


def _first_parts(kept: int, states: Tensors) -> Tensors:
    lses = _lses(states).clone()
    lses[kept:] = -math.inf
    return _having(states, lses)
