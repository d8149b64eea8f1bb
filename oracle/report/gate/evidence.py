"""Whether the reports meet a row, and if not, why.

A row is met when each of its kernels has one whole, current and passing run of the mode, device and
effort that it demands, and no current run of that mode and device has a finding.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oracle.core.results import Finding, KernelReport, Report
from oracle.report.gate.matrix import EFFORTS, Row
from oracle.report.gate.places import Place
from oracle.report.runs import Run, missing_shards

Kernel = tuple[str, str | None]  # its name and its op
Accepted = Callable[[KernelReport], Collection[str]]  # the causes that a file of known failures has

_VERDICTS = {
    "fail": "it failed; if all its findings are known, check it again with --known",
    "load_error": "a load error",
    "not_run": "not run",
    "incomplete": "incomplete",
}


@dataclass
class State:
    """A row's standing. `reasons` has the kernels that each reason applies to."""

    row: Row
    demanded: bool
    reasons: dict[str, list[str]] = field(default_factory=dict)
    evidence: list[Run] = field(default_factory=list)
    known: dict[tuple[str, str], Finding] = field(default_factory=dict)  # by kernel and cause

    def lacks(self, reason: str, kernel: str = "") -> None:
        names = self.reasons.setdefault(reason, [])
        if kernel and kernel not in names:
            names.append(kernel)


class _Weighed(NamedTuple):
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
        return self.misplaced or [*stale, *map(_finding, self.findings), *self.flaws]

    @property
    def distance(self) -> tuple[object, ...]:
        """The run that comes closest to the row gives the reason."""
        ran = self.run.mode is not None
        return bool(self.misplaced), not ran, bool(self.stale), len(self.reasons)


def judge(
    row: Row, places: Sequence[Place], runs: Sequence[Run], accepted: Accepted | None = None
) -> State:
    """`places` are the files or the module that the row's target stands for."""
    state = State(row, row.required)
    newest_first = sorted(runs, key=lambda each: each.report.started, reverse=True)
    wanted: list[Kernel] = []
    for place in places:
        weighed = [_weigh(row, place, run, accepted) for run in newest_first if place.holds(run)]
        _note_findings(state, row, weighed)
        found = _closest(row, sorted(_with_shards(weighed), key=lambda each: each.distance))
        wanted += found
        for (name, _), best in found.items():
            for reason in best.reasons if best else ["no report"]:
                state.lacks(reason, name or place.target.label)
            state.evidence += [best.run] if best and not best.reasons else []
        in_folder = place.target.may_be_empty and not found and not row.kernels
        if in_folder and any(_covers(row, "", op) for op in place.declared_ops()):
            state.lacks("no report", place.target.label)
    if state.evidence or not state.reasons:
        names, ops = {name.lower() for name, _ in wanted}, {op for _, op in wanted}
        absent = [name for name in row.kernels if name.lower() not in names]
        for name in absent + [op for op in row.ops if op not in ops]:
            state.lacks("no report", name)
    if not state.evidence and not state.reasons:
        state.lacks("no report")
    return state


def _covers(row: Row, name: str, op: str | None) -> bool:
    """A target that did not load has neither a name nor an op."""
    by_name = not row.kernels or not name or name.lower() in map(str.lower, row.kernels)
    return by_name and (not row.ops or op in (None, *row.ops))


def _note_findings(state: State, row: Row, weighed: list[_Weighed]) -> None:
    """No pass makes up for a finding in the same code, at whatever effort, seed or scope."""
    for each in weighed:
        kernel = each.run.kernel
        if not each.misplaced and not each.stale and _covers(row, kernel.name, kernel.op):
            for finding in kernel.findings:
                if finding in each.findings:
                    state.lacks(_finding(finding), kernel.name)
                else:
                    state.known.setdefault((kernel.name, finding.cause), finding)


def _closest(row: Row, weighed: list[_Weighed]) -> dict[Kernel, _Weighed | None]:
    """Each kernel of one place that the row covers, with the first of its runs.

    Which kernels a target has depends on the engine's version and on the machine. Each run lists
    them, and it is enough to cover the list of one good run. A scenario counts only if it is named.
    """

    def for_list_of(lister: _Weighed) -> dict[Kernel, _Weighed | None]:
        peers = [each for each in weighed if each.run.kernel.version == lister.run.kernel.version]
        listed = lister.run.kernel.siblings.items() or ([lister.kernel] if lister.reasons else [])
        named = [x.kernel for x in peers if x.kernel[0] in row.kernels or x.kernel[1] in row.ops]
        return {
            kernel: next((each for each in peers if each.kernel == kernel), None)
            for kernel in [*listed, *named]
            if _covers(row, *kernel)
        }

    good = [each for each in weighed if not each.reasons] or weighed[:1]
    return min(map(for_list_of, good), key=_gaps, default={})


def _gaps(found: dict[Kernel, _Weighed | None]) -> tuple[bool, int]:
    return not found, sum(not each or bool(each.reasons) for each in found.values())


def _with_shards(weighed: list[_Weighed]) -> Iterator[_Weighed]:
    """One run for each plan, which has the reasons of the plan's best other shards too."""
    weighed = sorted(weighed, key=lambda each: each.distance)
    plans: dict[object, dict[int, _Weighed]] = {}
    for each in weighed:
        plans.setdefault(each.run.plan, {}).setdefault(each.run.shard[0], each)
    for shards in plans.values():
        first = min(shards.values(), key=lambda each: (each.run.idle, each.distance))
        flaws, count = first.flaws[:], first.run.shard[1]
        if missing := [index for index in range(1, count + 1) if index not in shards]:
            flaws.append(missing_shards(missing, count))
        elif first.run.idle:
            flaws.append("not run: no shard had a case of it")
        for index in range(1, count + 1):
            strangers = (
                x for x in weighed if (x.kernel, x.run.shard) == (first.kernel, (index, count))
            )
            if other := shards.get(index) or next(strangers, None):
                new = [reason for reason in other.reasons if reason not in first.reasons]
                if index in missing and not new:
                    new = ["of another seed, effort, mode or code"]
                flaws += [f"shard {index}/{count}: {reason}" for reason in new]
        yield first._replace(flaws=flaws)


def _weigh(row: Row, place: Place, run: Run, accepted: Accepted | None) -> _Weighed:
    """If the row has a file of known failures, that has the last word on what is accepted."""
    kernel = run.kernel
    causes = accepted and accepted(replace(kernel, target=place.target.file or kernel.target))
    findings = [
        each
        for each in kernel.findings
        if (each.known is None if causes is None else each.cause not in causes)
    ]
    stale = place.stale(run) if run.mode else None
    flaws = [*_flaws(row, run.report), *([] if findings or run.idle else _no_pass(kernel))]
    return _Weighed(run, list(_misplaced(row, run)), stale, findings, flaws)


def _misplaced(row: Row, run: Run) -> Iterator[str]:
    """Hardware does for any mode. An interpreter shows that code compiles only if it did that."""
    if run.mode is None:
        return
    compiled = row.mode == "compiled only" and run.kernel.compiled_for
    if run.mode not in ("hardware", row.mode) and not compiled:
        yield f"a weaker mode: {run.mode}, not {row.mode}"
    elif not row.allows(run.kernel.device):
        yield f"another device: {run.kernel.device}, not {row.device}"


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


def _finding(finding: Finding) -> str:
    return f"a finding: {finding.headline} [{finding.cause}]"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
