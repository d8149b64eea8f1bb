"""Failures of a chunked kernel that turn on how much the tokens decay."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from oracle.core.expectations import Within
from oracle.core.explain import Call, Diagnosis
from oracle.core.op import Explanation
from oracle.ops.state.delta.case import DeltaCase, gates
from oracle.ops.state.running import LONGEST_CHUNK, window_sums
from oracle.spec.case import Tensors
from oracle.spec.op import DefinedOp
from oracle.spec.reference import call

Inputs = Tensors[DeltaCase]
_SEEN = 2.0**-18  # of a float32 running sum: a step that shows in it, in any order of adding
_FLOORS = (-5, -1)  # 16 tokens of the first, and 64 of the second, stay within float32's range
_PROBES = ("normal", "alike_keys", "sparse_keys")
_FEWEST_WRONG = 2
_GAIN = 8  # by which the error must fall


def no_decay(diagnosis: Diagnosis) -> Explanation | None:
    """The call is right once every token decays by a few last bits of the running sum."""
    if not diagnosis.first:
        return None
    log_decay = _log_decay(diagnosis)
    most = -_SEEN * window_sums(log_decay.abs(), LONGEST_CHUNK)
    head = diagnosis.violation.evidence["index"][1]
    if not (log_decay > most)[:, head].any():
        return None
    gate = _gate(diagnosis.inputs, log_decay > most, most)
    if not _mended(diagnosis, diagnosis.first, gate):
        return None
    headline = "It is wrong where a token does not decay, after tokens that do."
    detail = (
        "It is right once each token decays by a few last bits of the running sum. A parallel"
        " cumsum may rise at such a token, so a difference of two sums cannot serve as a mask."
    )
    return Explanation("no-decay", headline, (detail,))


def strong_decay(diagnosis: Diagnosis) -> Explanation | None:
    """These decays spoil other values too, and all are right once the decays have a floor."""
    log_decay, evidence = _log_decay(diagnosis), diagnosis.violation.evidence
    floors = [floor for floor in _FLOORS if log_decay.min() < floor]
    if not diagnosis.first or not floors:
        return None
    calls = [diagnosis.first, *map(diagnosis.call, _with_other_values(diagnosis))]
    wrong = [each for each in calls if each and each.wrong]
    if len(wrong) < _FEWEST_WRONG:
        return None
    for floor in floors:
        gate = _gate(diagnosis.inputs, log_decay < floor, torch.full_like(log_decay, floor))
        if all(_mended(diagnosis, each, gate) for each in wrong):
            break
    else:
        return None
    detail = (
        f"Here log decays reach {log_decay.min():.3g}. With none below {floor}, {len(wrong)} calls"
        " that failed are right. Splitting exp(g_i - g_j) into two factors does this, as does a"
        " running sum g that is clamped or rounded."
    )
    if diagnosis.first.outputs[evidence["result"]][evidence["wrong"]].isfinite().any():
        return Explanation("strong-decay", "It is wrong where tokens decay strongly.", (detail,))
    return Explanation("overflow", "A strong decay makes a value in it overflow.", (detail,))


def _with_other_values(diagnosis: Diagnosis) -> Iterator[Inputs]:
    """Only the decays stay as they are."""
    case, tensors = diagnosis.case, diagnosis.inputs.tensors
    decays = {name: tensors[name] for name in case.given if "beta" not in name}
    for step, probe in enumerate(_PROBES, 1):
        if other := diagnosis.build(case.but(probe=probe, seed=case.seed + step)):
            yield other.having(**decays)


def _mended(diagnosis: Diagnosis, failed: Call, gate: Mapping[str, Tensor]) -> bool:
    """Other decays may widen the bound, so a pass is not enough: the error must have gone."""
    again = diagnosis.call(failed.inputs.having(**gate))
    if not again or again.wrong or not failed.violation:
        return False
    name, wrong, was = (failed.violation.evidence[x] for x in ("result", "wrong", "comparison"))
    right = cast(Within, diagnosis.op.expectations(again.inputs)[name]).values

    def error(got: Tensor, expected: Tensor) -> Tensor:
        return (got.double() - expected)[wrong].abs().nan_to_num(torch.inf).max()

    return bool(error(was.got, was.expected) > _GAIN * error(again.outputs[name], right))


def _log_decay(diagnosis: Diagnosis) -> Tensor:
    _, log_decay = call(gates, cast(DefinedOp, diagnosis.op).named(diagnosis.inputs))
    return cast(Tensor, log_decay).nan_to_num(0, 0, 0)


def _gate(inputs: Inputs, where: Tensor, log_decay: Tensor) -> dict[str, Tensor]:
    """The argument that gives these log decays in those places, as nearly as its dtype can."""
    case, tensors = inputs.case, inputs.tensors
    name = next(each for each in case.given if each.endswith("decay"))
    gate = log_decay
    if case.raw:
        floor = cast(float | None, case.scalars["min_log_decay"])
        rate = tensors["a_log"].double().exp().view(-1, *[1] * case.by_channel)
        biased = (log_decay / floor).logit() / rate if floor else (-log_decay / rate).expm1().log()
        gate = biased - tensors[name.replace("raw_decay", "dt_bias")]
    return {name: torch.where(where, gate.to(tensors[name].dtype), tensors[name])}
