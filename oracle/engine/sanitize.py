"""`--sanitize`: small cases under compute-sanitizer's memcheck, with no guard zone to hide in."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

from oracle.core.results import SANITIZED, KernelReport, Outcome, Trial
from oracle.engine.diagnose import bare_finding
from oracle.engine.listener import Listener
from oracle.engine.nursery import Lost, Nursery
from oracle.engine.search import tally
from oracle.engine.shrink import Failure
from oracle.engine.subject import Subject, Worker, hired

# The boundary cases, and then a few small ones of each of the next configurations.
_INDICES = [*range(16), *(16 * block + i for block in range(1, 7) for i in range(3))]
_OPTIONS = ("--tool=memcheck", "--padding=256", "--report-api-errors=no", "--show-backtrace=device")


class Unavailable(Exception):
    """The sanitizer cannot watch this kernel here."""


def sanitize(subject: Subject, report: KernelReport, listener: Listener) -> None:
    """Add to a kernel's report. Where the sanitizer cannot run, a pass becomes incomplete."""
    try:
        with sanitized(subject) as worker:
            for index in _INDICES:
                drawn = worker.ask("draw", index=index, attempt=0, goal=None, law=None, avoid=[])
                trial = Trial(SANITIZED, drawn["case"])
                outcome = run_watched(worker, trial)
                tally(report, trial, outcome)
                if outcome.symptom == "sanitizer":
                    finding = bare_finding(
                        Failure(trial, outcome), worker.ask("describe", case=trial.case)
                    )
                    finding.digest = worker.ask("digest", case=trial.case)
                    finding.known = subject.known.reasons(report).get(finding.cause)
                    subject.settings.focus.keep(worker, finding)
                    report.findings.append(finding)
                    if report.unexpected:
                        report.verdict, report.reason = "fail", None
                    listener.found(report, finding)
                    return
        if not report.laws.get(SANITIZED):
            raise Unavailable("the kernel refused every boundary case")
    except Unavailable as error:
        report.verdict = "fail" if report.unexpected else "incomplete"
        report.reason = f"not sanitized: {error}"


@contextlib.contextmanager
def sanitized(subject: Subject) -> Iterator[Worker]:
    """A worker under the sanitizer, which has just caught a planted read past an allocation."""
    folders = os.pathsep.join(
        [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    )
    if subject.on_cpu:
        raise Unavailable("compute-sanitizer needs a kernel that runs on an NVIDIA GPU")
    if not (tool := shutil.which("compute-sanitizer", path=folders)):
        raise Unavailable("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with Nursery([tool, *_OPTIONS], environment, subject.settings.python) as nursery:
        slow = replace(subject.settings, timeout=subject.settings.compile_timeout)
        with hired(Subject(nursery, slow, on_cpu=False)) as worker, contextlib.suppress(Lost):
            worker.ask("read_out_of_bounds")
        if not _complaint(nursery):
            raise Unavailable("compute-sanitizer did not notice a planted error on this device")
        with hired(replace(subject, nursery=nursery, settings=slow)) as worker:
            yield worker


def run_watched(worker: Worker, trial: Trial) -> Outcome:
    """An invalid access brings the device down, and the sanitizer says which it was."""
    outcome = worker.run(trial)
    if outcome.kind == "crash" and (lines := _complaint(worker.subject.nursery)):
        facts = f"compute-sanitizer reports: {lines[0]}, {lines[1] if lines[1:] else ''}".rstrip(
            ", "
        )
        return Outcome("failed", facts, "out of bounds", "sanitizer", "\n".join(lines))
    return outcome


def _complaint(nursery: Nursery) -> list[str]:
    """The first error among what the sanitizer has printed since it was last asked."""
    _, found, rest = nursery.take_output().partition("========= Invalid ")
    lines = [line.removeprefix("=========").strip() for line in f"Invalid {rest}".splitlines()]
    return lines[: [*lines, ""].index("")][:12] if found else []
