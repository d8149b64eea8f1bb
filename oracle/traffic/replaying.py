"""Runs captures on any target, and shrinks those that fail. No torch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oracle.core.results import MATCHES, KernelReport, Report, SavedCase, Trial
from oracle.declare import UsageError
from oracle.engine import targets
from oracle.engine.listener import Listener
from oracle.engine.replay import examine_trial, hire_for, run_in_its_mode, why_not_judged
from oracle.engine.run import each_kernel, session
from oracle.engine.sanitize import Unavailable
from oracle.engine.settings import Settings
from oracle.engine.shrink import Failure
from oracle.engine.subject import Worker
from oracle.engine.survey import FoundKernel
from oracle.engine.triage import MAX_FINDINGS, TooSlow, Triage
from oracle.engine.verdict import COMPILED_ONLY, NO_HARDWARE, grant_pass, tally

WORKER = "oracle.traffic.worker"
_FAR_PAGES = ["big_pool", "high_pages"]


def replay_captures(
    calls: Sequence[SavedCase], specs: list[Any], settings: Settings, listener: Listener
) -> Report:
    """Without targets, each capture runs on the kernel that it was recorded from."""
    if not specs and (nameless := [each.source for each in calls if not each.target]):
        raise UsageError(f"{nameless[0]} names no target; give one with --target")
    ops = {each.op for each in calls}
    settings = replace(settings, op=ops.pop() if len(ops) == 1 else None)
    with session(settings, "a replay") as (report, survey):
        origins = dict.fromkeys(targets.recorded(each.target or "") for each in calls)
        candidates = survey.candidates(specs or origins)
        shares = {id(each): _share(each, candidates, calls, bool(specs)) for each in candidates}
        chosen = [each for each in candidates if shares[id(each)] or not each.report.op]
        if not chosen:
            recorded = ", ".join(dict.fromkeys(each.op for each in calls))
            raise UsageError(f"no kernel of these targets computes {recorded}")
        each_kernel(chosen, report, listener, lambda x: _examine(x, shares[id(x)], listener))
    return report


def _share(
    candidate: FoundKernel,
    candidates: list[FoundKernel],
    calls: Sequence[SavedCase],
    anywhere: bool,
) -> list[SavedCase]:
    """The calls for one kernel. In a target that has the recorded name, only that one runs."""
    kernel, label = candidate.report, candidate.target.label
    names = {(x.report.name, x.report.op) for x in candidates if x.target.label == label}

    def claims(call: SavedCase) -> bool:
        place, _, name = (call.target or "").rpartition(":")
        if not anywhere:
            same = (targets.built_in_name(place) or place) == (
                targets.built_in_name(label) or label
            )
            return same and (name, call.op) == (kernel.name, kernel.op)
        rival = name != kernel.name and (name, call.op) in names and not candidate.target.name
        return call.op == kernel.op and not rival

    return list(filter(claims, calls))


def _examine(candidate: FoundKernel, calls: list[SavedCase], listener: Listener) -> None:
    assert candidate.subject
    report, started = candidate.report, time.monotonic()
    report.verdict, report.reason = "incomplete", "the replay was cut short"
    listener.planned(report, len(calls))
    try:
        with hire_for(calls, candidate.subject) as worker:
            _Replay(worker, report, listener).run(calls)
    except Unavailable as error:
        report.verdict, report.reason = "not_run", str(error)
    except TooSlow:
        report.reason = "it is too slow to finish a call in time; raise --timeout"
    finally:
        if report.unexpected:
            report.verdict, report.reason = "fail", None
        report.seconds = round(time.monotonic() - started, 2)


class _Replay:
    """One kernel's calls, in the order in which they were made."""

    def __init__(self, worker: Worker, report: KernelReport, listener: Listener) -> None:
        self.worker = worker
        self.report = report
        self.listener = listener
        self._triage: Triage | None = None
        self._unjudged: list[str] = []

    def run(self, calls: list[SavedCase]) -> None:
        report = self.report
        for call in calls:
            cases = [call.trial.case, *call.trial.before]
            case, *before = self.worker.ask("extend", module=WORKER, function="fitted", cases=cases)
            trial = replace(call.trial, case=case, before=before)
            plain = trial == Trial(MATCHES, case) and not self.worker.subject.settings.debug
            if reason := self._search(trial) if plain else self._repeat(trial):
                self._unjudged.append(f"{call.source}: {reason}")
            self.listener.advanced(report)
            if len(report.unexpected) >= MAX_FINDINGS or reason == NO_HARDWARE:
                break
        report.planned = len(calls)
        grant_pass(report, self.worker.subject.settings)
        if self._unjudged:
            count = f"{len(self._unjudged)} of {len(calls)} calls were not judged, such as "
            report.verdict = "incomplete" if report.cases else "not_run"
            report.reason = count * (len(calls) > 1) + self._unjudged[0]

    def _search(self, trial: Trial) -> str | None:
        """Run a call, and shrink it if it fails. Gives the reason if it was not judged."""
        history = self.worker.history[:]
        trial, outcome = run_in_its_mode(self.worker, trial, self.report, self.listener)
        if outcome.status == "out of memory":  # the recorded pool need not fit here
            case = self.worker.ask("strip", case=trial.case, unwanted=_FAR_PAGES)
            outcome = self.worker.run(trial := replace(trial, case=case))
        tally(self.report, trial, outcome)
        if outcome.status == "failed":
            if not self._triage:  # its budget depends on the mode, which is known by now
                self._triage = Triage(self.worker, self.report)
                list(self._triage.excuses.try_saved())
                self.listener.failing(self.report, outcome.message)
            if finding := self._triage.consider(Failure(trial, outcome), history):
                self.listener.found(self.report, finding)
        elif outcome.status != "passed":
            return why_not_judged(outcome)
        return None

    def _repeat(self, trial: Trial) -> str | None:
        """A case that a check saved under another law, or with earlier calls, is small already."""
        report, count = self.report, len(self.report.findings)
        examine_trial(self.worker, trial, report, self.listener)
        for finding in report.findings[count:]:
            self.worker.subject.settings.focus.keep(self.worker, finding)
            self.listener.found(report, finding)
        return None if report.reason == COMPILED_ONLY else report.reason
