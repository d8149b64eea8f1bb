"""Whether a report is still about the code that is here."""

from __future__ import annotations

from pathlib import Path

from oracle.core import digests
from oracle.core.results import KernelReport, Report


def stale(report: Report, kernel: KernelReport, *roots: Path) -> str | None:
    """Why the evidence is out of date, if it is.

    A relative source file is taken from the first of `roots` that has it.
    """
    if not report.checks or not kernel.sources:
        return "the report carries no digests of its code"
    if report.checks != digests.of_checks():
        return "the oracle's checks have changed since the run"
    for name, digest in digests.files(kernel.sources).items():
        places = [root / name for root in roots]
        if name.startswith(digests.OURS):
            name = name.removeprefix(digests.OURS)
            places = [digests.PACKAGE / name]
        path = next(filter(Path.is_file, places), None)
        if path is None:
            return f"{name} was checked, and is not here"
        if digests.of_file(path) != digest:
            return f"{name} has changed since the run"
    return None
