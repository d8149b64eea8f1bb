"""Finds the reports under some folders, and joins the shards of each run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from oracle.core import digests
from oracle.core.results import NO_SHARE, ONE_LAW, KernelReport, Mode, Report
from oracle.declare import UsageError
from oracle.report.files import read_report
from oracle.report.merge import floored, merged
from oracle.report.timings import Benchmark, read_benchmark

REPORT, BENCHMARK = "report.json", "bench.json"


@dataclass(frozen=True)
class Run:
    """What one report, or the shards of one run, say of one kernel."""

    path: Path
    report: Report
    kernel: KernelReport

    @property
    def label(self) -> str:
        return ":".join(filter(None, (self.kernel.target, self.kernel.name)))

    @property
    def file(self) -> str | None:
        """The target's own file, as the run named it."""
        return next(iter(digests.files(self.kernel.sources)), None)

    @property
    def shard(self) -> tuple[int, int]:
        index, count = (self.report.shard or "1/1").split("/")
        return int(index), int(count)

    @property
    def idle(self) -> bool:
        """Whether it is a shard that had no case of this kernel to run."""
        return self.kernel.reason == NO_SHARE and self.shard[1] > 1

    @property
    def mode(self) -> Mode | None:
        return self.kernel.mode or ("hardware" if self.idle else None)

    @property
    def plan(self) -> tuple[object, ...]:
        """What shards must have in common to add up to a whole."""
        report, kernel = self.report, self.kernel
        own, op = self.file or "", f"{digests.OP}{kernel.op}"
        code = report.checks, kernel.version, kernel.sources.get(own), kernel.sources.get(op)
        work = report.effort, report.seed, report.scope, self.shard[1]
        return kernel.name, kernel.op, frozenset(kernel.siblings), self.mode, code, work


@dataclass
class Found:
    """Everything under some folders. The files of findings are named from the working folder."""

    reports: dict[Path, Report] = field(default_factory=dict)
    benchmarks: dict[Path, Benchmark] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # each names a file and the cause

    @property
    def runs(self) -> list[Run]:
        return [
            Run(path, report, kernel)
            for path, report in self.reports.items()
            for kernel in report.kernels
        ]

    @property
    def aborted(self) -> list[Run]:
        """For each run that went wrong before it named a target, one that stands for them all."""
        return [
            Run(path, report, KernelReport("", ""))
            for path, report in self.reports.items()
            if not report.kernels and (report.interrupted or report.errors)
        ]

    @property
    def problems(self) -> list[str]:
        """What went wrong apart from any kernel."""
        problems = self.unreadable[:]
        files: dict[Path, Report | Benchmark] = {**self.reports, **self.benchmarks}
        for path, each in files.items():
            problems += [f"{path}: the run was interrupted"] * each.interrupted
            problems += [f"{path}: an error of the oracle's own\n{text}" for text in each.errors]
        return problems

    def whole_runs(self) -> list[Run]:
        """With shards joined, the newest together. A run that lacks one does not pass."""
        groups: dict[object, list[dict[int, Run]]] = {}
        for run in sorted(self.runs, key=lambda each: each.report.started, reverse=True):
            if run.report.scope == ONE_LAW and run.path.parent.parent / REPORT in self.reports:
                continue
            attempts = groups.setdefault((run.kernel.target, run.plan), [])
            if all(run.shard[0] in each for each in attempts):
                attempts.append({})
            next(each for each in attempts if run.shard[0] not in each)[run.shard[0]] = run
        wholes = [joined(shards) for attempts in groups.values() for shards in attempts]
        return sorted(wholes, key=lambda each: (each.kernel.target, str(each.mode), each.path))


def find(places: Iterable[Path], *, benchmarks: bool = False) -> Found:
    """A place is a folder to search, or a file. A copy of a report counts once."""
    found, originals = Found(), []
    names = (REPORT, BENCHMARK) if benchmarks else (REPORT,)
    for path in _files(places, names, found.unreadable):
        try:
            if benchmarks and path.name == BENCHMARK:
                if (benchmark := read_benchmark(path)) not in found.benchmarks.values():
                    found.benchmarks[path] = benchmark
            elif (report := _read(path)) not in originals:
                originals.append(report)
                found.reports[path] = _from_here(report, path.parent)
        except UsageError as error:
            found.unreadable.append(str(error))
    return found


def _files(places: Iterable[Path], names: Iterable[str], errors: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        errors.append(f"cannot read {error.filename} ({error.strerror}); check the path")

    visited = set()
    for place in places:
        if place.is_file():
            yield place
            continue
        for folder, below, files in os.walk(place, onerror=note, followlinks=True):
            below.sort()
            if (real := os.path.realpath(folder)) in visited:
                below.clear()
                continue
            visited.add(real)
            yield from (Path(folder, name) for name in names if name in files)


def _read(path: Path) -> Report:
    report = read_report(path)
    if report.shard is not None:
        numbers = re.fullmatch(r"(\d{1,4})/(\d{1,4})", report.shard)
        if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
            raise UsageError(f"{path} is damaged: its shard {report.shard!r:.40} is not I/N")
    judged = {(each.cases, bool(each.reached or each.not_reached)) for each in report.kernels}
    if not report.checks and judged - {(0, False)} == {(1, False)}:
        report.scope = "a replay"  # the first release did not say so
    return report


def _from_here(report: Report, folder: Path) -> Report:
    def script(name: str | None) -> str | None:
        """Scripts are large, and often left out of a report that is kept."""
        return (
            str(folder / name)
            if name and name.isprintable() and os.access(folder / name, os.F_OK)
            else None
        )

    def moved(kernel: KernelReport) -> KernelReport:
        findings = [
            replace(
                each,
                case_file=each.case_file and str(folder / each.case_file),
                script_file=script(each.script_file),
            )
            for each in kernel.findings
        ]
        return floored(replace(kernel, findings=findings))

    return replace(report, kernels=list(map(moved, report.kernels)))


def joined(shards: dict[int, Run]) -> Run:
    """One run of these shards, which are given by their numbers."""
    parts = [shards[index] for index in sorted(shards)]
    report = merged([replace(each.report, kernels=[each.kernel]) for each in parts])
    (kernel,), count = report.kernels, parts[0].shard[1]
    devices = dict.fromkeys(each.kernel.device for each in parts if each.kernel.device)
    kernel.device = " and ".join(devices) or None
    kernel.reached = kernel.reached if count > 1 else parts[0].kernel.reached
    if missing := [index for index in range(1, count + 1) if index not in shards]:
        kernel.reason = "; ".join(filter(None, (missing_shards(missing, count), kernel.reason)))
        kernel.verdict = "incomplete" if kernel.verdict == "pass" else kernel.verdict
    return Run(parts[0].path, report, kernel)


def missing_shards(indices: list[int], count: int) -> str:
    listed = ", ".join(f"{index}/{count}" for index in indices[:8])
    more = f" and {len(indices) - 8} more" if len(indices) > 8 else ""
    return f"missing shard{'s' * (len(indices) > 1)} {listed}{more}"
