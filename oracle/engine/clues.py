"""What a worker's experiments on a failure have shown. No torch."""

from __future__ import annotations

from typing import NamedTuple

from oracle.engine.messages import Cause


class Variation(NamedTuple):
    """The same call, made many times with fresh memory filled in turn in several ways."""

    wrong: list[bool]  # of each call
    varies: bool  # the results differ though the fill is the same
    follows_memory: bool  # they differ between fills, and only so
    right_with: list[str]  # the fills that give a right result


class Clues(NamedTuple):
    """What can be said of a wrong value that its op has no account of."""

    cause: Cause | None = None
    where: str | None = None  # the wrong elements lie
    doubt: str | None = None  # why coarser `numerics` are not offered
