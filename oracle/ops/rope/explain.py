"""Tested accounts of a wrong rotation. They also serve the rotation that is fused with a write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oracle.core.explain import Account, Call, Inquiry, agreed, survivors
from oracle.core.op import Explanation


def overread(inquiry: Inquiry) -> Explanation | None:
    """A load leaves the table, and the same case is right in a longer one."""
    access, case = inquiry.violation.evidence.get("access"), inquiry.case
    if (
        access
        and access.buffer == "cos_sin"
        and inquiry.passes(case.but(spare_rows=case.head_size))
    ):
        headline = "Loads run past their row of cos_sin, and from the last rows they leave it."
        return Explanation("out-of-bounds-load-cos-sin", headline)
    return None


def wrong_rotation(inquiry: Inquiry, longer: Any) -> Explanation | None:
    """`longer` is the failing case with several tokens."""
    if not inquiry.first or inquiry.violation.evidence["result"] not in ("q", "k"):
        return None
    case = inquiry.case
    varied = longer.but(max_position=40, spare_rows=20, order="random", exponents=(0, 0))
    # Position 0 does not turn, so many accounts fit a small case: they must foresee this one too.
    calls = inquiry.calls([varied], [varied.but(interleaved=not case.interleaved)])
    return _wrapped(inquiry) or agreed(survivors(_accounts(inquiry), calls))


def _accounts(inquiry: Inquiry) -> Iterator[Account[Call]]:
    def account(cause: str, headline: str, change: Callable[[Any], Any]) -> Account[Call]:
        return inquiry.changed(Explanation(cause, headline), change)

    if inquiry.case.interleaved:
        headline = "Lane i is paired with lane i + rotary_size / 2, although `interleaved` is true."
        yield account("ignored-interleaved", headline, _styled(False))
    else:
        cause = (
            "ignored-interleaved" if inquiry.op.kernel.names("interleaved") else "misordered-pairs"
        )
        headline = "Lane 2i is paired with lane 2i + 1, although `interleaved` is not true."
        yield account(cause, headline, _styled(True))
    backwards = _tabled(lambda cos, sin: (cos, -sin))
    yield account("misordered-sin", "The pairs turn in the wrong direction.", backwards)
    swapped = _tabled(lambda cos, sin: (sin, cos))
    yield account("misordered-cos-sin", "The cosines and the sines are swapped.", swapped)
    counted = _placed(lambda positions: torch.arange(len(positions)))
    yield account("ignored-positions", "Token t turns as if it were at position t.", counted)
    run = _placed(lambda positions: positions[:1] + torch.arange(len(positions)))
    yield account("ignored-positions", "The positions are taken to be consecutive.", run)
    earlier = _placed(lambda positions: positions - 1)
    yield account("wrong-position", "Each token turns as the position before it.", earlier)


def _styled(interleaved: bool) -> Callable[[Any], Any]:
    return lambda inputs: replace(inputs, case=inputs.case.but(interleaved=interleaved))


def _tabled(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Callable[[Any], Any]:
    def changed(inputs: Any) -> Any:
        rows = torch.cat(change(*inputs.table.rows.chunk(2, 1)), 1)
        return replace(inputs, table=replace(inputs.table, rows=rows))

    return changed


def _placed(change: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda x: replace(x, positions=change(x.positions).clamp(0, x.table.length - 1))


def _wrapped(inquiry: Inquiry) -> Explanation | None:
    """Positions pass up to a limit of an integer type, and fail from there on."""
    case = inquiry.case.but(order="same")
    for power in (15, 16):
        limit = 2**power
        if case.max_position < limit or not inquiry.passes(case.but(max_position=limit - 1)):
            return None
        beyond = (case.but(max_position=limit + n) for n in (0, 1, limit // 3))
        if all(inquiry.passes(each) is False for each in beyond):
            detail = f"The same tokens pass at position {limit - 1:,}, and fail from there on."
            headline = f"An index overflows where the position reaches 2^{power}."
            return Explanation("wrapped-offset", headline, (detail,))
    return None
