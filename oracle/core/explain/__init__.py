"""What the explanations of all ops share. docs/findings.md gives the method.

An op's `explain` hands `investigate` a function of a `Diagnosis`. That function lists rival
hypotheses, gathers further calls, and keeps what survives them:

    def _own(diagnosis):
        hypotheses = [diagnosis.changed(Explanation("ignored-eps", "..."), without_eps), ...]
        return agreed(survivors(hypotheses, diagnosis.calls(other_values, other_sizes)))
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from oracle.core.caller import Caller
from oracle.core.explain.addressing import misaddressed, needed_places, pool_views
from oracle.core.explain.diagnosis import Call, Diagnosis, Spent, complaint, redeclared
from oracle.core.explain.hypotheses import Fit, Hypothesis, agreed, fit_within, survivors
from oracle.core.explain.reads import overread
from oracle.core.explain.rounding import narrow_arithmetic, nudged
from oracle.core.explain.words import extent, numbered, times
from oracle.core.explain.writes import stale_scratch, stray_write, unwritten
from oracle.core.op import Explanation, Op
from oracle.core.violation import Violation

__all__ = [
    "Call",
    "Diagnosis",
    "Fit",
    "Hypothesis",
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
    "times",
    "unwritten",
]

Step = Callable[[Diagnosis], Explanation | None]


def investigate(
    op: Op, violation: Violation, caller: Caller | None, *steps: Step
) -> Explanation | None:
    """The first hypothesis that a step can give. Most ops' steps begin `stray_write, unwritten`.

    A failure that needs certain strides or a large pool is one of addressing, whatever the wrong
    values resemble, so the steps are not asked.
    """
    diagnosis = Diagnosis(op, violation, caller)
    with contextlib.suppress(Spent):
        if places := needed_places(diagnosis):
            return next(filter(None, (misaddressed(diagnosis, each) for each in places)), None)
        if found := next(filter(None, (step(diagnosis) for step in steps)), None):
            return found
    with contextlib.suppress(Spent):  # it has a budget of its own
        return overread(Diagnosis(op, violation, caller))
    return None
