"""Hypotheses of a whole output on ordinary data. They cost little, at any length of context."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.compare import shares
from oracle.core.explain import Diagnosis, agreed, complaint
from oracle.core.op import Explanation

if TYPE_CHECKING:
    from oracle.ops.attention.op import PagedAttention


def gain_in_words(gain: float, whose: str = "The output") -> tuple[str, str]:
    """The cause and the headline."""
    return "output-gain", f"{whose} is {gain:.3g} times what it should be."


def all_zeros(diagnosis: Diagnosis) -> Explanation | None:
    if not diagnosis.first or diagnosis.first.outputs["out"].any():
        return None
    return Explanation("unwritten-output", "The output is all zeros, as if it was never written.")


def common_factor(op: PagedAttention, diagnosis: Diagnosis) -> Explanation | None:
    """A gain or a scale, of all heads or of one, without which the result is right."""
    evidence = diagnosis.violation.evidence
    pooled = "trend" in evidence
    # A case that was shrunk until one element fails has too few keys to tell faults apart.
    if not diagnosis.case.ordinary or not (pooled or (diagnosis.first and not diagnosis.caller)):
        return None
    expected, outputs = op.expect(diagnosis.inputs), evidence["outputs"]
    out = outputs["out"].double()

    def worst(x: Tensor) -> float:
        return float(shares(x, expected.out, expected.out_bound)[expected.judged].max())

    found = []
    for name, trend in expected.trends.items():
        excess = trend.excess(out - expected.out)
        head = int((excess / trend.allowance)[:-1].abs().argmax())
        for at, heads in ((-1, slice(None)), (head, head)):
            mended, factor = out.clone(), 1 + float(excess[at])
            if name == "gain":
                mended[:, heads] /= factor
            else:
                mended[:, heads] -= excess[at] * trend.direction[:, heads]
            decisive = abs(excess[at]) > trend.allowance[at] and 2 * worst(mended) < worst(out)
            if decisive and not complaint(op, diagnosis.inputs, {"out": mended}):
                found.append(_in_words(name, factor, at))
                break
    return agreed(found)


def _in_words(name: str, factor: float, head: int) -> Explanation:
    of = f" of head {head}" if head >= 0 else ""
    if name == "gain":
        return Explanation(*gain_in_words(factor, f"The output{of}"))
    return Explanation("effective-scale", f"The scale{of} is {factor:.3g} times what it should be.")
