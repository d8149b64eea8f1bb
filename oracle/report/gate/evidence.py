"""Whether the reports meet a row, and if not, why.

A row is met when each of its kernels has one whole, current and passing run of the mode, device and
effort that it demands, no later run went wrong, and no current run of that mode and device has a
finding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from oracle.core.results import Finding
from oracle.report.gate.matrix import Row
from oracle.report.gate.places import Place
from oracle.report.gate.weighing import (
    Accepted,
    Kernel,
    Weighed,
    finding_reason,
    outranked,
    shortfalls,
    weigh,
)
from oracle.report.runs import Run, joined, missing_shards


@dataclass
class State:
    """A row's standing. `reasons` has the kernels that each reason applies to.

    `known` has, by kernel, cause and entry, each accepted finding and its run's count of cases.
    """

    row: Row
    demanded: bool
    reasons: dict[str, list[str]] = field(default_factory=dict)
    evidence: list[Run] = field(default_factory=list)
    known: dict[tuple[str, str, str], tuple[Finding, int]] = field(default_factory=dict)

    def lacks(self, reason: str, kernel: str = "") -> None:
        names = self.reasons.setdefault(reason, [])
        if kernel and kernel not in names:
            names.append(kernel)


def judge(
    row: Row, places: Sequence[Place], runs: Sequence[Run], accepted: Accepted | None = None
) -> State:
    """`places` are the files or the module that the row's target stands for."""
    state = State(row, row.required)
    newest_first = sorted(runs, key=lambda each: each.report.started, reverse=True)
    wanted: list[Kernel] = []
    held = [
        [weigh(row, place, run, accepted) for run in newest_first if place.holds(run)]
        for place in places
    ]
    listings = [
        place.listing(each.run)
        for place, weighed in zip(places, held, strict=True)
        for each in weighed
        if each.run.mode and not each.misplaced and not each.stale
    ]
    for place, weighed in zip(places, held, strict=True):
        unloaded = [weigh(row, place, run, None) for run in newest_first if place.was_due(run)]
        weighed = [outranked(row, each, [*weighed, *unloaded]) for each in weighed]
        wholes = sorted(_with_shards(row, weighed), key=lambda each: each.distance)
        _note_findings(state, row, wholes + weighed)
        found = _closest(row, wholes)
        wanted += found
        for (name, _), best in found.items():
            for reason in best.reasons if best else ["no report"]:
                state.lacks(reason, name or place.label)
            state.evidence += [best.run] if best and not best.reasons else []
        if place.target.may_be_empty and not found and not row.kernels:
            declared = place.ops(listings)
            if declared is None:
                state.lacks("no report, and no check of the folder saw it as it is", place.label)
            elif any(_covers(row, "", op) for op in declared):
                state.lacks("no report", place.label)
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


def _note_findings(state: State, row: Row, weighed: list[Weighed]) -> None:
    """No pass makes up for a finding in the same code, at whatever effort, seed or scope."""
    for each in weighed:
        kernel = each.run.kernel
        if not each.misplaced and not each.stale and _covers(row, kernel.name, kernel.op):
            for finding in kernel.findings:
                if finding.known is None:
                    state.lacks(finding_reason(finding), kernel.name)
                else:
                    entry = kernel.name, finding.cause, finding.known
                    state.known.setdefault(entry, (finding, kernel.cases))


def _closest(row: Row, weighed: list[Weighed]) -> dict[Kernel, Weighed | None]:
    """Each kernel of one place that the row covers, with the first of its runs.

    Which kernels a target has depends on the engine's version and on the machine. Each run lists
    them, and it is enough to cover the list of one good run. A scenario counts only if it is named.
    """

    def for_list_of(lister: Weighed) -> dict[Kernel, Weighed | None]:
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


def _gaps(found: dict[Kernel, Weighed | None]) -> tuple[bool, int]:
    return not found, sum(not each or bool(each.reasons) for each in found.values())


def _with_shards(row: Row, weighed: list[Weighed]) -> Iterator[Weighed]:
    """One run for each plan, which has the reasons of the plan's best other shards too."""
    weighed = sorted(weighed, key=lambda each: each.distance)
    plans: dict[object, dict[int, Weighed]] = {}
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
        whole = first.run
        if count > 1 and not first.reasons and not flaws:
            kernel = joined({index: each.run for index, each in shards.items()}).kernel
            whole = replace(whole, kernel=kernel)
        if not first.reasons and not flaws:
            flaws += shortfalls(row, whole.kernel)
        yield first._replace(run=whole, flaws=flaws)
