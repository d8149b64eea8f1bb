"""What speaks against one run as evidence for a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from oracle.core import digests
from oracle.core.results import Finding, KernelReport, Report
from oracle.report.gate.matrix import EFFORTS, Row
from oracle.report.gate.places import Place
from oracle.report.runs import Run

Kernel = tuple[str, str | None]  # its name and its op
Accepted = Callable[[KernelReport, Finding], str | None]  # why a file of known failures takes it

_VERDICTS = {
    "fail": "it failed; if all its findings are known, check it again with --known",
    "load_error": "a load error",
    "not_run": "not run",
    "incomplete": "incomplete",
}


class Weighed(NamedTuple):
    run: Run
    misplaced: list[str]  # another mode or device
    stale: str | None
    findings: list[Finding]  # that are not accepted
    flaws: list[str]  # all else

    @property
    def kernel(self) -> Kernel:
        kernel = self.run.kernel
        return kernel.name, kernel.op or kernel.siblings.get(kernel.name)

    @property
    def reasons(self) -> list[str]:
        stale = [f"stale: {self.stale}"] if self.stale else []
        return self.misplaced or [*stale, *map(finding_reason, self.findings), *self.flaws]

    @property
    def distance(self) -> tuple[object, ...]:
        """The run that comes closest to the row gives the reason."""
        ran = self.run.mode is not None
        return bool(self.misplaced), not ran, bool(self.stale), len(self.reasons)


def weigh(row: Row, place: Place, run: Run, accepted: Accepted | None) -> Weighed:
    """If the row has a file of known failures, that has the last word on what is accepted."""
    if accepted:
        here = replace(run.kernel, target=place.target.file or run.kernel.target)
        judged = [replace(each, known=accepted(here, each)) for each in here.findings]
        run = replace(run, kernel=replace(run.kernel, findings=judged))
    findings = run.kernel.unexpected
    stale = place.stale(run, row.pinned) if run.mode else None
    flaws = [*_flaws(row, run.report), *([] if findings or run.idle else _no_pass(run.kernel))]
    return Weighed(run, list(_misplaced(row, run)), stale, findings, flaws)


def outranked(row: Row, each: Weighed, others: Sequence[Weighed]) -> Weighed:
    """A pass does not count once a later run of the same kernel has gone wrong.

    Reports tell time in whole seconds, and a tie goes against the pass.
    """
    run = each.run
    for other in others if not each.reasons else ():
        later = other.run
        same_kernel = later.kernel.name in ("", run.kernel.name) and (
            later.kernel.op in (None, run.kernel.op)
        )
        same_part = later.shard == run.shard or later.shard[1] != run.shard[1]
        newer = later.path != run.path and later.report.started >= run.report.started
        if newer and same_kernel and same_part and (mishap := _mishap(row, other)):
            return each._replace(flaws=[f"a newer run went wrong, in {later.path}: {mishap}"])
    return each


def shortfalls(row: Row, kernel: KernelReport) -> Iterator[str]:
    """What a row demands of a whole run, with its shards joined."""
    if row.max_refused is not None and kernel.refused_share > row.max_refused:
        yield f"too many cases refused: {kernel.refused_share:.1%}, over {row.max_refused:.1%}"
    reached = set(map(_plain, kernel.reached))
    if missing := [each for each in row.features if _plain(each) not in reached]:
        yield f"no case was judged with {', '.join(missing)}"


def finding_reason(finding: Finding) -> str:
    return f"a finding: {finding.headline} [{finding.cause}]"


def _plain(goal: str) -> str:
    return "".join(goal.lower().split())


def _mishap(row: Row, each: Weighed) -> str | None:
    """How a run went wrong, unless it was of other code or on another device.

    A finding is no mishap: it fails the row whatever its age. Nor is a run on a machine that
    lacks what the kernel needs.
    """
    kernel, report = each.run.kernel, each.run.report
    elsewhere = each.misplaced or (kernel.device and _wrong_device(row, kernel))
    if elsewhere or (each.stale and digests.OP + str(kernel.op) in kernel.sources):
        return None
    if report.interrupted or report.errors:
        return next(_flaws(row, report))
    unjudged = kernel.verdict == "not_run" and (kernel.refused or kernel.out_of_memory)
    cut_short = (unjudged or kernel.verdict == "incomplete") and not report.scope
    failed = kernel.verdict == "fail" and not kernel.findings
    return next(_no_pass(kernel)) if cut_short or failed or kernel.verdict == "load_error" else None


def _misplaced(row: Row, run: Run) -> Iterator[str]:
    """Hardware does for any mode. An interpreter shows that code compiles only if it did that."""
    if run.mode is None:
        return
    compiled = row.mode == "compiled only" and run.kernel.compiled_for
    if run.mode not in ("hardware", row.mode) and not compiled:
        yield f"a weaker mode: {run.mode}, not {row.mode}"
    elif reason := _wrong_device(row, run.kernel):
        yield reason


def _wrong_device(row: Row, kernel: KernelReport) -> str | None:
    """As for `--require-hardware`, the CPU will do only for a kernel that declares it."""
    if not row.allows(kernel.device):
        return f"another device: {kernel.device}, not {row.device}"
    if row.accelerated and (kernel.device or "").startswith("CPU") and not kernel.declares_device:
        return f'another device: {kernel.device}, not a GPU or a TPU; device = "CPU" would take it'
    return None


def _flaws(row: Row, report: Report) -> Iterator[str]:
    if report.interrupted:
        yield "an interrupted run"
    if report.errors:
        yield f"an error of the oracle's own: {_last_line(report.errors[0])}"
    if report.scope:
        yield f"only a part of a check: {report.scope}"
    if row.effort and report.effort not in EFFORTS[EFFORTS.index(row.effort) :]:
        yield f"too little effort: {report.effort}, not {row.effort}"


def _no_pass(kernel: KernelReport) -> Iterator[str]:
    if kernel.verdict != "pass":
        yield ": ".join(filter(None, (_VERDICTS[kernel.verdict], kernel.reason)))
    elif not kernel.mode or not (kernel.cases or kernel.mode == "compiled only"):
        yield "not run: no case was judged"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
