"""Runs one saved trial again, on any target."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from oracle.core.results import (
    COMPILES,
    LEAKS,
    MATCHES,
    SANITIZED,
    SECOND_CALL,
    KernelReport,
    Outcome,
    Report,
    SavedCase,
    Trial,
)
from oracle.declare import UsageError
from oracle.engine.debug import Debugged, debugged
from oracle.engine.diagnose import bare_finding, diagnose
from oracle.engine.excuses import Excuses
from oracle.engine.listener import Listener
from oracle.engine.modes import mode_behind
from oracle.engine.run import each_kernel, session
from oracle.engine.sanitize import Unavailable, run_watched, sanitized
from oracle.engine.settings import Settings
from oracle.engine.shrink import Failure, Shrinker
from oracle.engine.subject import Worker, WorkerSpec, open_worker
from oracle.engine.survey import FoundKernel
from oracle.engine.targets import recorded
from oracle.engine.verdict import NO_HARDWARE, grant_pass, tally


def replay(saved: SavedCase, specs: list[Any], settings: Settings, listener: Listener) -> Report:
    """Without targets, the case runs on the kernel that it was found on."""
    with session(replace(settings, op=saved.op), "a replay") as (report, survey):
        if ours := saved.op in survey.environment["ops"]:
            with open_worker(survey.subject) as worker:
                _validate(worker, saved)
        if not specs and not saved.target:
            raise UsageError(f"{saved.source} names no target; give one with --target")
        candidates = _namesakes(survey.candidates(specs or [recorded(str(saved.target))]), saved)
        for subject in [] if ours else [each.subject for each in candidates if each.subject][:1]:
            with open_worker(subject) as worker:  # only the target knows an op of its own
                _validate(worker, saved)

        def examine(candidate: FoundKernel) -> None:
            assert candidate.subject
            try:
                with hire_for([saved], candidate.subject) as worker:
                    examine_trial(worker, saved.trial, candidate.report, listener)
            except Unavailable as error:
                candidate.report.reason = str(error)
            for finding in candidate.report.findings:
                finding.digest = saved.digest
                listener.found(candidate.report, finding)

        each_kernel(candidates, report, listener, examine)
    return report


def hire_for(cases: Sequence[SavedCase], subject: WorkerSpec) -> AbstractContextManager[Worker]:
    if subject.settings.debug:
        return debugged(subject)
    watched = any(each.trial.law == SANITIZED for each in cases)
    return sanitized(subject) if watched else open_worker(subject)


def _namesakes(candidates: list[FoundKernel], saved: SavedCase) -> list[FoundKernel]:
    """Of a target that has a kernel with the saved one's name, only that kernel."""
    name = (saved.target or "").rpartition(":")[2]
    having = {each.target.label for each in candidates if each.report.name == name}
    return [c for c in candidates if c.report.name == name or c.target.label not in having]


def examine_trial(worker: Worker, trial: Trial, report: KernelReport, listener: Listener) -> None:
    """Give the report the verdict of this one trial."""
    settings = worker.subject.settings
    trial, outcome = run_in_its_mode(worker, trial, report, listener)
    report.planned += 1
    tally(report, trial, outcome)
    if outcome.status == "failed":
        failure, stateful = Failure(trial, outcome), bool(trial.before) or trial.law == SECOND_CALL
        if settings.debug or outcome.symptom in ("sanitizer", LEAKS):  # no further call is made
            finding = bare_finding(failure, worker.ask("describe", case=trial.case))
        else:
            finding = diagnose(Shrinker(worker, failure, fresh=stateful))
        excuses = Excuses(worker, report)
        if not settings.debug:
            list(excuses.try_saved())
        report.findings.append(excuses.adopt(finding, failure))
    if report.unexpected:
        report.verdict, report.reason = "fail", None
    elif outcome.status in ("passed", "failed"):
        grant_pass(report, settings)
    else:
        report.verdict, report.reason = "not_run", why_not_judged(outcome)


def run_in_its_mode(
    worker: Worker, trial: Trial, report: KernelReport, listener: Listener
) -> tuple[Trial, Outcome]:
    """Run a trial, again if that shows another mode, and show what the kernel printed."""
    compiles = trial.law == COMPILES  # a kernel that can be run is judged on such a case
    trial = replace(trial, law=MATCHES) if compiles else trial
    outcome = run_watched(worker, trial) if trial.law == SANITIZED else worker.run(trial)
    printed = worker.printed
    if mode := outcome.other_mode or mode_behind(worker, outcome.kind):
        report.mode = mode
        if worker.subject.settings.require_hardware:
            return trial, Outcome("interpreted")
        worker.switch_to(mode)
        if worker.subject.compiled_only and (compiles or worker.subject.settings.compile_only):
            trial = replace(trial, law=COMPILES)
        outcome, printed = worker.run(trial), worker.printed
    if isinstance(worker, Debugged) and worker.interprets:
        report.mode = "interpreted"
        if worker.subject.settings.require_hardware:
            return trial, Outcome("interpreted")
    if printed:
        report.printed = printed
        listener.printed(report, printed)
    return trial, outcome


def why_not_judged(outcome: Outcome) -> str:
    return NO_HARDWARE if outcome.other_mode else f"{outcome.status}: {outcome.message}"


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
