"""compute-sanitizer's four tools, which run beside the search: briefly, or under `--sanitize`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from oracle.core.results import (
    INTERMITTENT,
    MATCHES,
    RACE,
    UNINITIALISED,
    UNREPEATABLE,
    Finding,
    KernelReport,
)
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.excuses import Excuses
from oracle.engine.listener import Listener
from oracle.engine.sanitizer.reports import plain_name
from oracle.engine.sanitizer.watch import Watch, is_a_complaint
from oracle.engine.sanitizer.watching import program
from oracle.engine.shrink import Failure
from oracle.engine.verdict import CannotRun, give

_SECONDS_AFTER_A_FINDING = 60  # a kernel that hangs would take far longer
_SOUGHT = {
    "memcheck": "accesses out of bounds",
    "racecheck": "races",
    "synccheck": "misused barriers",
    "initcheck": "reads of unwritten memory",
}
# What the search makes of a fault that a tool can place in the source.
_VAGUE = (RACE, UNINITIALISED, INTERMITTENT, UNREPEATABLE, "wrong-value", "crash", "hang")


@contextlib.contextmanager
def beside_the_search(spec: WorkerSpec, report: KernelReport, listener: Listener) -> Iterator[None]:
    """Adds to the kernel's report once the search has ended."""
    if (problem := _obstacle(spec)) or not spec.settings.leads:
        yield
        meant_for_a_gpu = not spec.on_cpu or report.mode != "hardware" or spec.settings.sanitize
        if spec.settings.leads and report.cases and meant_for_a_gpu:
            _not_checked(spec, report, f"GPU races were not looked for: {problem}")
        return
    watch = Watch(spec)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(watch.run)
        try:
            yield
            placed = report.unexpected and not any(map(_is_vague, report.unexpected))
            if not report.cases or (placed and spec.settings.fail_fast):
                return
            if report.unexpected and not wait([running], _SECONDS_AFTER_A_FINDING).done:
                return
            running.result()
            _place_the_vague(watch, report)
        except KeyboardInterrupt:
            if report.verdict == "pass":
                give(report, "incomplete", "compute-sanitizer was cut short")
            raise
        finally:
            watch.cancel()
    _note(watch, report)
    failures = [each.failure for each in watch.tools if each.failure]
    with Worker(spec) as worker:
        for failure in sorted(failures, key=is_a_complaint, reverse=True):
            if finding := _filed(failure, watch.kernels, Excuses(worker, report)):
                give(report, "fail")
                listener.found(report, finding)


def _place_the_vague(watch: Watch, report: KernelReport) -> None:
    """A crash or a race may need sizes that none of the tools' own cases had."""
    if not any(each.failure and is_a_complaint(each.failure) for each in watch.tools):
        vague = [x for x in report.unexpected if x.kind == "crash" or x.cause == RACE]
        if cases := [each.trial.case for each in vague[:1] if not each.files]:
            watch.look_at(cases)


def _obstacle(spec: WorkerSpec) -> str | None:
    if spec.settings.sanitize is False:
        return "--no-sanitize"
    try:
        program(spec)
    except CannotRun as error:
        return str(error)
    return None


def _not_checked(spec: WorkerSpec, report: KernelReport, why: str) -> None:
    """Where the sanitizer was asked for, a pass becomes incomplete."""
    if spec.settings.sanitize and report.verdict == "pass":
        give(report, "incomplete", why)
    else:
        report.notes.append(why)


def _note(watch: Watch, report: KernelReport) -> None:
    report.laws |= {each.law: each.cases for each in watch.tools if each.cases}
    problems: dict[str, list[str]] = {}
    for each in watch.tools:
        if each.harmless:
            note = "reads unwritten memory, and no result depended on what that held"
            report.notes.append(f"{each.harmless[0]} {note}")
        if each.left_out:
            cases = f"{each.left_out} of its {each.left_out + len(each.due)} cases"
            report.notes.append(f"{each.tool} left out {cases}: it cannot judge mbarriers")
        if each.problem:
            problems.setdefault(each.problem, []).append(_SOUGHT[each.tool])
        elif not each.due and not each.left_out:
            writers = "Triton's or a library's" if watch.kernels else "a library's"
            report.not_applicable.append(f"{each.tool} (every kernel is {writers})")
    for problem, sought in problems.items():
        what = "races" if len(sought) == len(watch.tools) else " and ".join(sought)
        _not_checked(watch.spec, report, f"{what} were not looked for: {problem}")


def _filed(failure: Failure, kernels: set[str], excuses: Excuses) -> Finding | None:
    """The finding that a failure makes or makes clearer, unless it is known."""
    worker, report = excuses.worker, excuses.report
    finding = failure.described(worker)
    finding.explained = is_a_complaint(failure)
    names = sorted(set(map(plain_name, kernels)))
    if finding.explained and names and not any(name in finding.headline for name in names):
        finding.headline += f" That is part of the kernel {' or '.join(names)}."
    if not finding.explained:
        if report.unexpected:
            return None
        if excuses and worker.run(replace(failure.trial, law=MATCHES)).status == "failed":
            return None
    if same := next((x for x in report.unexpected if _same_fault(x, finding)), None):
        return _made_clearer(same, finding)
    worker.complete(finding)
    finding.after_cases, finding.after_seconds = report.cases, report.seconds
    if (twin := excuses.adopt(finding, failure)) is finding:
        report.findings.append(finding)
    else:
        twin.failures += 1
    return None if twin.known else twin


def _is_vague(finding: Finding) -> bool:
    return any(f"{finding.cause}-".startswith(f"{cause}-") for cause in _VAGUE)


def _same_fault(earlier: Finding, new: Finding) -> bool:
    if new.kind == "out of bounds":
        return earlier.kind in ("crash", "stray write", "out of bounds") or _is_vague(earlier)
    return earlier.kind == "race" or _is_vague(earlier)


def _made_clearer(earlier: Finding, new: Finding) -> Finding:
    """It keeps its case. The tool's words lead, unless it has a cause that they would hide."""
    if _is_vague(earlier) and not earlier.traceback.startswith(tuple(_SOUGHT)):
        earlier.details.insert(0, earlier.headline)
        earlier.cause, earlier.headline, earlier.explained = new.cause, new.headline, True
        earlier.traceback, earlier.when = new.traceback, None
    else:
        earlier.details.append(new.headline)
    return earlier
