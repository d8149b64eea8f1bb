"""`oracle.check_serving` and `oracle.check_ranks`: the commands, from Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oracle.api import PathLike, Recorder, _concluded, _listed, _settings
from oracle.core.results import Report
from oracle.scenarios import run


def check_serving(target: Any = None, *, out: PathLike | None = None, **flags: Any) -> Report:
    """Play a serving engine against a write and an attention, and return the report.

    `target` and the keywords are as for `oracle.check`: a file with both kernels, say, or
    `[write, attend]`. Nothing is raised for a finding: see `report.passed`.
    """
    recorder = Recorder(out)
    return _concluded(run.serving(_listed(target), _settings(flags), recorder), recorder)


def check_ranks(
    target: Any = None,
    *,
    ranks: int | Sequence[int] = (),
    out: PathLike | None = None,
    **flags: Any,
) -> Report:
    """Run context parallelism on groups of 2, 3 and 4 processes, or of `ranks`.

    `target` has a `cp_attention`, a `cp_all_gather` or a `paged_attention`. The keywords are as
    for `oracle.check`. Nothing is raised for a finding: see `report.passed`.
    """
    recorder = Recorder(out)
    report = run.ranks(_listed(target), _settings(flags), recorder, _listed(ranks))
    return _concluded(report, recorder)
