"""Tested hypotheses of tokens that were dealt wrongly. A wrong answer often has a wrong shape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oracle.core.caller import Caller, flattened
from oracle.core.case import Case
from oracle.core.explain import Diagnosis, redeclared
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.declare import Unsupported

WrongFormula = Callable[[Any], Sequence[Tensor]]  # from the inputs to the results


def other_mode(diagnosis: Diagnosis, cases: Sequence[Case]) -> Explanation | None:
    """Every case passes when it is dealt, and judged, in the mode that was not declared."""
    if not diagnosis.caller:
        return None
    mode = "zigzag" if diagnosis.op.options.cp_mode == "round_robin" else "round_robin"
    op = redeclared(diagnosis.op, cp_mode=mode)
    taken = [case for case in cases if not op.refusal(case)]
    try:
        for case in taken:
            Caller(op, diagnosis.caller.runner).call(op.build(case))
    except (Violation, Unsupported):
        return None
    headline, remedy = f"The tokens are dealt in {mode}.", f'cp_mode="{mode}"'
    return Explanation("cp-mode", headline, remedy=remedy) if len(taken) > 1 else None


def reproduced(
    diagnosis: Diagnosis, cases: Sequence[Case], mistakes: Mapping[Explanation, WrongFormula]
) -> Explanation | None:
    """The first rival that gives exactly what the kernel does, on each case that it takes."""
    built = [inputs for inputs in map(diagnosis.build, cases) if inputs]
    seen = [(inputs, _returned(diagnosis, inputs)) for inputs in built]
    for explanation, mistake in mistakes.items() if len(seen) > 1 else ():
        if all(_equal(got, mistake(inputs)) for inputs, got in seen):
            return explanation
    return None


def _returned(diagnosis: Diagnosis, inputs: Any) -> list[Any]:
    with contextlib.suppress(Violation, Unsupported):
        if launch := diagnosis.launch(inputs):
            with launch.guard():
                returned = launch.fire()
            return flattened(launch.values.get("out") if returned is None else returned)
    return []


def _equal(got: Sequence[Any], wanted: Sequence[Tensor]) -> bool:
    return len(got) == len(wanted) and all(
        isinstance(a, Tensor) and torch.equal(a.cpu().double(), b.double())
        for a, b in zip(got, wanted, strict=True)
    )
