"""Runs one saved trial again, on any target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oracle.core.results import (
    COMPILES,
    MATCHES,
    SANITIZED,
    SECOND_CALL,
    KernelReport,
    Report,
    SavedCase,
    Trial,
)
from oracle.declare import UsageError
from oracle.engine.diagnose import bare_finding, diagnose
from oracle.engine.listener import Listener
from oracle.engine.run import each_kernel, session
from oracle.engine.sanitize import Unavailable, run_watched, sanitized
from oracle.engine.search import NO_HARDWARE, tally
from oracle.engine.settings import Settings
from oracle.engine.shrink import Failure, Shrinker
from oracle.engine.subject import Worker, hired
from oracle.engine.survey import Candidate
from oracle.engine.targets import recorded


def replay(saved: SavedCase, specs: list[Any], settings: Settings, listener: Listener) -> Report:
    """Without targets, the case runs on the kernel that it was found on."""
    with session(replace(settings, op=saved.op), "a replay") as (report, survey):
        with hired(survey.subject) as worker:
            _validate(worker, saved)
        if not specs and not saved.target:
            raise UsageError(f"{saved.source} names no target; give one with --target")
        candidates = _namesakes(survey.candidates(specs or [recorded(str(saved.target))]), saved)

        def examine(candidate: Candidate) -> None:
            assert candidate.subject
            hire = sanitized if saved.trial.law == SANITIZED else hired
            try:
                with hire(candidate.subject) as worker:
                    examine_trial(worker, saved.trial, candidate.report)
            except Unavailable as error:
                candidate.report.reason = str(error)
            for finding in candidate.report.findings:
                finding.digest = saved.digest
                listener.found(candidate.report, finding)

        each_kernel(candidates, report, listener, examine)
    return report


def _namesakes(candidates: list[Candidate], saved: SavedCase) -> list[Candidate]:
    """Of a target that has a kernel with the saved one's name, only that kernel."""
    name = (saved.target or "").rpartition(":")[2]
    having = {each.target.label for each in candidates if each.report.name == name}
    return [c for c in candidates if c.report.name == name or c.target.label not in having]


def examine_trial(worker: Worker, trial: Trial, report: KernelReport) -> None:
    """Give the report the verdict of this one trial."""
    compiles = trial.law == COMPILES  # a kernel that can be run is judged on such a case
    trial = replace(trial, law=MATCHES) if compiles else trial
    outcome = run_watched(worker, trial) if trial.law == SANITIZED else worker.run(trial)
    if outcome.other_mode:
        report.mode = outcome.other_mode
        if worker.subject.settings.require_hardware:
            report.reason = NO_HARDWARE
            return
        worker.subject = worker.subject.in_mode(outcome.status)
        if compiles and worker.subject.compiled_only:
            trial = replace(trial, law=COMPILES)
        outcome = worker.run(trial)
    tally(report, trial, outcome)
    if outcome.status == "passed":
        report.verdict, report.reason = "pass", None
    elif outcome.symptom == "sanitizer":
        report.verdict, report.reason = "fail", None
        report.findings.append(bare_finding(Failure(trial, outcome)))
    elif outcome.status == "failed":
        report.verdict, report.reason = "fail", None
        stateful = bool(trial.before) or trial.law == SECOND_CALL
        report.findings.append(diagnose(Shrinker(worker, Failure(trial, outcome), fresh=stateful)))
    else:
        report.verdict, report.reason = "not_run", f"{outcome.status}: {outcome.message}"
    for finding in report.findings:
        finding.known = worker.subject.known.reasons(report).get(finding.cause)
        report.verdict = "fail" if report.unexpected else "pass"


def _validate(worker: Worker, saved: SavedCase) -> None:
    try:
        for case in saved.trial.before:
            worker.ask("validate", op=saved.op, case=case)
        digest = worker.ask(
            "validate", op=saved.op, case=saved.trial.case, build=bool(saved.digest)
        )
    except UsageError as error:
        raise UsageError(f"{saved.source} is not a valid case: {error}") from None
    if digest and digest != saved.digest:
        raise UsageError(
            f"{saved.source} is damaged: it no longer builds the inputs that were saved."
            ' If you edited it on purpose, remove its "digest"'
        )
