"""How a run is narrowed to something other than the whole plan, such as one model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.core.results import Finding, Report
    from oracle.engine.subject import Worker
    from oracle.engine.survey import FoundKernel, Survey


@dataclass(frozen=True)
class Focus:
    """By default it narrows nothing. `scope` says in words what a subclass narrows a run to.

    With a `planner`, a worker calls `plan_for(op, ..., **arguments)` of that module in place of
    `Plan(op, ...)`. The plan that it returns may have another op.
    """

    scope: str | None = None
    planner: str | None = None
    arguments: dict[str, Any] | None = None

    def choose(self, candidates: list[FoundKernel], survey: Survey) -> list[FoundKernel]:
        """The kernels that the run concerns."""
        return candidates

    def conclude(self, report: Report) -> None:
        """Add what only the whole run can tell, such as the layers that were covered."""

    def keep(self, worker: Worker, finding: Finding) -> None:
        """Give the finding all that its case needs in order to be replayed."""


def concerned(
    candidates: list[FoundKernel], reasons: list[str | None], *, served: bool = True
) -> list[FoundKernel]:
    """Leave out the kernels that have a reason, provided that the others give a verdict.

    If they do not, or if such a kernel was asked for by name, it is reported as not run.
    """
    served, kept = served and None in reasons, []
    for each, reason in zip(candidates, reasons, strict=True):
        if reason and each.report.verdict != "load_error":
            if served and not each.target.name:
                continue
            each.subject, each.report.reason = None, reason
        kept.append(each)
    return kept
