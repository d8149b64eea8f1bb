"""Tells arithmetic that is narrower than declared from a small mistake in the formula."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oracle.core.explain.diagnosis import Call, Diagnosis, redeclared
from oracle.core.formats import FORMATS, saturate, torch_dtype
from oracle.core.op import Explanation
from oracle.core.sizes import counted
from oracle.core.stream import Stream
from oracle.core.violation import Violation

Nudge = Callable[[Any, Stream], Any]  # the inputs, with each tensor of values `nudged`
Alter = Callable[[Any, Callable[[Tensor], Tensor]], Any]  # the inputs, each such tensor changed
Errors = Callable[[Call], Tensor]  # signed, as shares of the bound

_NUDGES = 4
# Of two stages that give the same bound, the first is named. Every op has operands.
_STAGES = {
    "operands": ("tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    "weights": ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    "sums": ("float16", "bfloat16"),
}


def nudged(x: Tensor, stream: Stream) -> Tensor:
    """x with each element up to an eighth smaller: every rounding changes, and little else."""
    return saturate(x.double() * (1 - stream.uniform(*x.shape) / 8), x.dtype)


def narrow_arithmetic(
    diagnosis: Diagnosis,
    calls: Sequence[Call],
    nudge: Nudge,
    errors: Errors,
    alter: Alter | None = None,
) -> Explanation | None:
    """All calls pass under coarser `numerics`, and the errors behave like roundings."""
    if not diagnosis.caller or not _coarser(diagnosis, calls, _STAGES):
        return None
    for call in [each for each in calls if each.wrong][:4]:
        tries = (diagnosis.call(nudge(call.inputs, Stream("nudge", n))) for n in range(_NUDGES))
        near = [each for each in tries if each]
        if not _scattered(call, near, errors):
            continue
        tried = [*calls, *near]
        if change := _coarser(diagnosis, tried, _STAGES):
            (name,) = change.values()
            # A bound that is wider in one stage often covers a rounding in another.
            if alter and _exact_in(diagnosis, [x for x in near if x.wrong], alter, name):
                change = _coarser(diagnosis, tried, {"operands": [name]}) or change
            numerics = {**diagnosis.op.options.numerics, **change}
            line = f"numerics={json.dumps(numerics)}"
            detail = (
                f"Its errors change at random with the inputs' low bits, and all of"
                f" {counted(len(tried), 'call')} pass under {line}."
            )
            headline = "The arithmetic is narrower than declared."
            return Explanation("narrow-arithmetic", headline, (detail,), line)
    return None


def _scattered(call: Call, near: Sequence[Call], errors: Errors) -> bool:
    """A mistake gives nearly the same error on nearly the same inputs. A rounding does not."""
    if len(near) < _NUDGES or sum(each.wrong for each in near) < _NUDGES / 2:
        return False
    first, *later = (errors(each).nan_to_num(0, 0, 0) for each in (call, *near))
    wrong = first.abs() > 1
    kept = torch.stack(later)[:, wrong].mean(0) @ first[wrong] / first[wrong].square().sum()
    return bool(kept.abs() < 0.4)


def _exact_in(diagnosis: Diagnosis, calls: Sequence[Call], alter: Alter, name: str) -> bool:
    """Whether the calls are right on inputs that this format holds exactly."""
    dtype = torch_dtype("float16" if name == "tf32" else name)  # the same precision

    def rounded(x: Tensor) -> Tensor:
        return saturate(saturate(x.double(), dtype).double(), x.dtype)

    again = (diagnosis.call(alter(call.inputs, rounded)) for call in calls)
    return all(each and not each.wrong for each in again)


def _coarser(
    diagnosis: Diagnosis, calls: Sequence[Call], stages: Mapping[str, Sequence[str]]
) -> dict[str, str] | None:
    """The change of one stage that passes all calls with the tightest bound."""
    declared, widths = dict(diagnosis.op.options.numerics), {}
    precision = diagnosis.op.precision(diagnosis.case.dtype)
    for stage, formats in stages.items():
        for name in sorted(formats, key=lambda each: each != diagnosis.case.dtype):  # the likeliest
            if FORMATS[name].unit <= getattr(precision, stage).unit:
                continue
            diagnosis.check_budget()
            op = redeclared(diagnosis.op, numerics=declared | {stage: name})
            try:
                scores = [op.judge(call.inputs, call.outputs) for call in calls]
            except Violation:
                continue
            if any(
                score.informative and call.wrong for score, call in zip(scores, calls, strict=True)
            ):
                widths[stage, name] = sum(min(score.width, 1) for score in scores)
                break
    return dict([min(widths, key=widths.__getitem__)]) if widths else None
