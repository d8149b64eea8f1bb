"""What the explanations of all ops share. docs/findings.md gives the method.

An op's `explain` hands `investigate` a function of an `Inquiry`. That function lists rival
accounts, gathers further calls, and keeps what survives them:

    def _own(inquiry):
        accounts = [inquiry.changed(Explanation("ignored-eps", "..."), without_eps), ...]
        return agreed(survivors(accounts, inquiry.calls(other_values, other_sizes)))
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from oracle.core.bench import Bench
from oracle.core.explain.accounts import Account, Fit, agreed, fit_within, survivors
from oracle.core.explain.addressing import misaddressed, needed_places, pool_views
from oracle.core.explain.inquiry import Call, Inquiry, Spent, complaint, redeclared
from oracle.core.explain.rounding import narrow_arithmetic, nudged
from oracle.core.explain.words import extent, numbered
from oracle.core.explain.writes import stale_scratch, stray_write, unwritten
from oracle.core.op import Explanation, Op
from oracle.core.violation import Violation

__all__ = [
    "Account",
    "Call",
    "Fit",
    "Inquiry",
    "agreed",
    "complaint",
    "extent",
    "fit_within",
    "investigate",
    "narrow_arithmetic",
    "nudged",
    "numbered",
    "pool_views",
    "redeclared",
    "stale_scratch",
    "stray_write",
    "survivors",
    "unwritten",
]

Step = Callable[[Inquiry], Explanation | None]


def investigate(
    op: Op, violation: Violation, bench: Bench | None, *steps: Step
) -> Explanation | None:
    """The first account that a step can give. Most ops' steps begin `stray_write, unwritten`.

    A failure that needs certain strides or a large pool is one of addressing, whatever the wrong
    values resemble, so the steps are not asked.
    """
    inquiry = Inquiry(op, violation, bench)
    with contextlib.suppress(Spent):
        if places := needed_places(inquiry):
            return next(filter(None, (misaddressed(inquiry, each) for each in places)), None)
        return next(filter(None, (step(inquiry) for step in steps)), None)
    return None
