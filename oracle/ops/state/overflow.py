"""Tells an overflow in a kernel with a state from a wrong formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from oracle.core.explain import Diagnosis
from oracle.core.op import Explanation
from oracle.ops.state.batch import S


def overflow(
    milder: Callable[[S], Iterable[tuple[S, str]]], diagnosis: Diagnosis
) -> Explanation | None:
    """Every wrong value is infinite or NaN, and the same case with milder values is right.

    `milder` gives such cases, each with what it means that it passes.
    """
    evidence, case = diagnosis.violation.evidence, diagnosis.case
    if not diagnosis.first:
        return None
    if diagnosis.first.outputs[evidence["result"]][evidence["wrong"]].isfinite().any():
        return None
    for other, detail in milder(case):
        if other != case and diagnosis.passes(other):
            return Explanation("overflow", "A value in the kernel overflows.", (detail,))
    return None
