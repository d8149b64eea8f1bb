"""Tested accounts of a failure."""

from __future__ import annotations

from oracle.core.bench import Bench
from oracle.core.op import Explanation, Op
from oracle.core.violation import Violation


def explain(op: Op, violation: Violation, bench: Bench | None) -> Explanation | None:
    return None
