"""`--sanitize`: small cases under compute-sanitizer's memcheck, with no guard zone to hide in."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace

from oracle.core.results import MATCHES, SANITIZED, KernelReport, Outcome, Trial
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.excuses import Excuses
from oracle.engine.fork_server import ForkServer, Lost
from oracle.engine.listener import Listener
from oracle.engine.shrink import Failure
from oracle.engine.verdict import CannotRun, give, tally

# The boundary cases, and then a few small ones of each of the next configurations.
_INDICES = [*range(16), *(16 * block + i for block in range(1, 7) for i in range(3))]
_ERROR = re.compile(
    r"^={9} (?! |$|COMPUTE-SANITIZER|(ERROR|LEAK) SUMMARY|Warning|Target app)", re.M
)
_OPTIONS = ("--tool=memcheck", "--padding=256", "--report-api-errors=no", "--show-backtrace=device")


def sanitize(spec: WorkerSpec, report: KernelReport, listener: Listener) -> None:
    """Add to a kernel's report. Where the sanitizer cannot run, a pass becomes incomplete."""
    try:
        with sanitized(spec) as worker:
            excuses = Excuses(worker, report)
            for index in _INDICES:
                trial = replace(worker.ask.draw(index), law=SANITIZED)
                outcome = run_watched(worker, trial)
                tally(report, trial, outcome)
                report.planned += outcome.status in ("passed", "failed")
                failure = Failure(trial, outcome)
                if outcome.status == "failed" and _counts(failure, excuses, spec.fork_server):
                    give(report, "fail")
                    listener.found(report, report.findings[-1])
                    return
        if not report.laws.get(SANITIZED):
            raise CannotRun("the kernel refused every boundary case")
    except CannotRun as error:
        give(report, "incomplete", f"not sanitized: {error}")


def _counts(failure: Failure, excuses: Excuses, unwatched: ForkServer) -> bool:
    """Any failure is a new finding, unless it is known or the plain search has it already."""
    worker, report = excuses.worker, excuses.report
    finding = failure.described(worker)
    if any(each.signature == finding.signature for each in report.unexpected):
        return False
    if excuses:  # the search has matched this case with the entries, if it fails there too
        with Worker(replace(worker.spec, fork_server=unwatched)) as plain:
            if plain.run(replace(failure.trial, law=MATCHES)).signature == finding.signature:
                return False
    worker.complete(finding)
    if (twin := excuses.adopt(finding, failure)) is finding:
        report.findings.append(finding)
    else:
        twin.failures += 1
    return not twin.known


@contextlib.contextmanager
def sanitized(spec: WorkerSpec) -> Iterator[Worker]:
    """A worker under the sanitizer, which has just caught a planted read past an allocation."""
    folders = os.pathsep.join(
        [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    )
    if spec.on_cpu:
        raise CannotRun("compute-sanitizer needs a kernel that runs on an NVIDIA GPU")
    if not (tool := shutil.which("compute-sanitizer", path=folders)):
        raise CannotRun("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with ForkServer([tool, *_OPTIONS], environment, spec.settings.python) as fork_server:
        slow = replace(spec.settings, timeout=spec.settings.compile_timeout)
        with (
            Worker(WorkerSpec(fork_server, slow, on_cpu=False)) as worker,
            contextlib.suppress(Lost),
        ):
            worker.ask.read_out_of_bounds()
        if not any(line.startswith("Invalid") for line in _complaint(fork_server)):
            raise CannotRun("compute-sanitizer did not notice a planted error on this device")
        with Worker(replace(spec, fork_server=fork_server, settings=slow)) as worker:
            yield worker


def run_watched(worker: Worker, trial: Trial) -> Outcome:
    """A bad access brings the device down as a rule, and the sanitizer says which it was."""
    outcome = worker.run(trial)
    lines = _complaint(worker.spec.fork_server)
    if lines and (outcome.kind == "crash" or lines[0].startswith("Invalid")):
        facts = f"compute-sanitizer reports: {lines[0]}, {lines[1] if lines[1:] else ''}".rstrip(
            ", "
        )
        return Outcome("failed", facts, "out of bounds", "sanitizer", "\n".join(lines))
    return outcome


def _complaint(fork_server: ForkServer) -> list[str]:
    """The first error among what the sanitizer has printed since it was last asked."""
    output = fork_server.take_output()
    found = _ERROR.search(output)
    report = output[found.start() :] if found else ""
    lines = [line.removeprefix("=========").strip() for line in report.splitlines()]
    return lines[: [*lines, ""].index("")][:12]
