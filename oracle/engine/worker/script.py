"""A failure as a script that runs without the oracle."""

from __future__ import annotations

from oracle.core.op import Op
from oracle.core.results import Trial
from oracle.core.violation import Violation
from oracle.engine.targets import Target


def standalone(
    op: Op, trial: Trial, violation: Violation | None, target: Target, name: str, headline: str
) -> str | None:
    """`violation` is None for a crash or a hang, which cannot be shown again in this process."""
    return None
