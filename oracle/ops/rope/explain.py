"""Why a rotation is wrong, whether it stands alone or is fused with a write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oracle.core.explain import Call, Diagnosis, Hypothesis, agreed, survivors
from oracle.core.op import Explanation


def overread(diagnosis: Diagnosis) -> Explanation | None:
    """A load leaves the table, and the same case is right in a longer one."""
    access, case = diagnosis.violation.evidence.get("access"), diagnosis.case
    if (
        access
        and access.buffer == "cos_sin"
        and diagnosis.passes(case.but(spare_rows=case.head_size))
    ):
        headline = "Loads run past their row of cos_sin, and from the last rows they leave it."
        return Explanation("out-of-bounds-load-cos-sin", headline)
    return None


def wrong_rotation(diagnosis: Diagnosis, longer: Any) -> Explanation | None:
    """`longer` is the failing case with several tokens."""
    if not diagnosis.first or diagnosis.violation.evidence["result"] not in ("q", "k"):
        return None
    case = diagnosis.case
    varied = longer.but(max_position=40, spare_rows=20, order="random", exponents=(0, 0))
    # Position 0 does not turn, so many hypotheses fit a small case: they must foresee this one too.
    calls = diagnosis.calls([varied], [varied.but(interleaved=not case.interleaved)])
    return _wrapped(diagnosis) or agreed(survivors(_hypotheses(diagnosis), calls))


def _hypotheses(diagnosis: Diagnosis) -> Iterator[Hypothesis[Call]]:
    def hypothesis(cause: str, headline: str, change: Callable[[Any], Any]) -> Hypothesis[Call]:
        return diagnosis.changed(Explanation(cause, headline), change)

    if diagnosis.case.interleaved:
        headline = "Lane i is paired with lane i + rotary_size / 2, although `interleaved` is true."
        yield hypothesis("ignored-interleaved", headline, _styled(False))
    else:
        cause = (
            "ignored-interleaved"
            if diagnosis.op.kernel.names("interleaved")
            else "misordered-pairs"
        )
        headline = "Lane 2i is paired with lane 2i + 1, although `interleaved` is not true."
        yield hypothesis(cause, headline, _styled(True))
    backwards = _tabled(lambda cos, sin: (cos, -sin))
    yield hypothesis("misordered-sin", "The pairs turn in the wrong direction.", backwards)
    swapped = _tabled(lambda cos, sin: (sin, cos))
    yield hypothesis("misordered-cos-sin", "The cosines and the sines are swapped.", swapped)
    counted = _placed(lambda positions: torch.arange(len(positions)))
    yield hypothesis("ignored-positions", "Token t turns as if it were at position t.", counted)
    run = _placed(lambda positions: positions[:1] + torch.arange(len(positions)))
    yield hypothesis("ignored-positions", "The positions are taken to be consecutive.", run)
    earlier = _placed(lambda positions: positions - 1)
    yield hypothesis("wrong-position", "Each token turns as the position before it.", earlier)


def _styled(interleaved: bool) -> Callable[[Any], Any]:
    return lambda inputs: replace(inputs, case=inputs.case.but(interleaved=interleaved))


def _tabled(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Callable[[Any], Any]:
    def changed(inputs: Any) -> Any:
        rows = torch.cat(change(*inputs.table.rows.chunk(2, 1)), 1)
        return replace(inputs, table=replace(inputs.table, rows=rows))

    return changed


def _placed(change: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda x: replace(x, positions=change(x.positions).clamp(0, x.table.length - 1))


def _wrapped(diagnosis: Diagnosis) -> Explanation | None:
    """Positions pass up to a limit of an integer type, and fail from there on."""
    case = diagnosis.case.but(order="same")
    for power in (15, 16):
        limit = 2**power
        if case.max_position < limit or not diagnosis.passes(case.but(max_position=limit - 1)):
            return None
        beyond = (case.but(max_position=limit + n) for n in (0, 1, limit // 3))
        if all(diagnosis.passes(each) is False for each in beyond):
            detail = f"The same tokens pass at position {limit - 1:,}, and fail from there on."
            headline = f"An index overflows where the position reaches 2^{power}."
            return Explanation("wrapped-offset", headline, (detail,))
    return None
