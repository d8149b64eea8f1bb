"""Groups failures by cause, so that one fault neither floods the report nor hides the next."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from oracle.core.results import (
    AFTER_A_CALL,
    LEAKS,
    NOT_ALWAYS,
    RACE,
    SANITIZERS,
    Finding,
    KernelReport,
    Recipe,
    Signature,
    Trial,
    same_words,
)
from oracle.declare import UsageError
from oracle.engine.client import Worker
from oracle.engine.diagnose import diagnose, unrepeatable
from oracle.engine.excuses import Excuses
from oracle.engine.shrink import (
    FINDING_SECONDS,
    REPEATS,
    Failure,
    Shrinker,
    afresh,
    on_its_own,
    reproduce,
)

MAX_FINDINGS = 10
# What each step may cost in all, for a kernel on hardware and for an interpreted one.
_BUDGETS = {"recheck": (200, 40), "strip": (30, 10), "shrink": (14, 8)}
_UNSTEADY = (*NOT_ALWAYS, RACE, "hang", LEAKS)
_SECONDS_FOR_CRASHES = 45  # after which a crash that looks like an earlier one is taken for it
_SECOND_LOOKS = (10, 40)  # failures that are shrunk although they look like an earlier one


class TooSlow(Exception):
    """A call timed out, but smaller ones take seconds and do return: that is no hang."""


class Triage:
    """Failures with the same symptom that need the same conditions are taken to be one."""

    def __init__(self, worker: Worker, report: KernelReport) -> None:
        self.worker = worker
        self.findings = report.findings
        self.excuses = Excuses(worker, report)
        interpreted = worker.spec.interpreted
        self._left = Counter({step: costs[interpreted] for step, costs in _BUDGETS.items()})
        self._by_needs: dict[tuple[Signature, frozenset[str]], Finding] = {}
        self._hazards: list[str] = []  # of the failures that were filed under another's finding
        self._crash_seconds = 0.0
        self._deadline = 0.0  # of the failure at hand

    def avoid(self) -> list[str]:
        """Conditions to leave out of later cases, where their failures would only mask others."""
        hazards = [name for each in self.findings for name in each.hazards[:1]]
        costly = [
            each for each in self.findings if each.kind in ("crash", "hang") and not each.hazards
        ]
        return hazards + self._hazards + [name for each in costly for name in each.needs[:1]]

    def consider(self, failure: Failure, history: list[Recipe]) -> Finding | None:
        """Account for a failure. Returns its finding, if that is a new one."""
        started = time.monotonic()
        finding = self._consider(failure, history)
        if failure.outcome.kind == "crash":
            self._crash_seconds += time.monotonic() - started
        return finding

    def _consider(self, failure: Failure, history: list[Recipe]) -> Finding | None:
        list(self.excuses.try_saved())
        rest = self.excuses.take(failure)
        if not isinstance(rest, Failure):
            return rest
        failure, alike = rest, self._lookalike(rest)
        if alike and not self._worth_a_look(alike, failure):
            alike.failures += 1
            return None
        self._deadline = time.monotonic() + FINDING_SECONDS
        shrinker = self._shrinker(failure)
        needs: frozenset[str] = frozenset()
        if self._new and failure.outcome.kind != "hang" and shrinker.fails(failure.trial):
            shrinker.strip()
            needs = frozenset(each.name for each in shrinker.needs())
            same = self._by_needs.get((failure.outcome.signature, needs))
            if same and same.failures not in _SECOND_LOOKS:
                same.failures += 1
                return None
        if not self._spend("shrink") and alike:
            alike.failures += 1
            return None
        self.findings.append(Finding.of(failure.trial, failure.outcome))  # in case of Ctrl-C
        try:
            finding = self._investigate(shrinker.best, history, needs)
        except (TooSlow, UsageError):
            self.findings.pop()
            raise
        self.findings.pop()
        return self._file(finding, failure, needs)

    def consider_saved(self, failure: Failure) -> Finding | None:
        """As `consider`, for a case that was shrunk before it was saved."""
        worker, trial = self.worker, failure.trial
        debugging = worker.spec.settings.debug
        if debugging or trial.law in SANITIZERS or failure.outcome.symptom == LEAKS:
            finding = failure.described(worker)
        else:
            stateful = bool(trial.before) or trial.law in AFTER_A_CALL
            finding = diagnose(Shrinker(worker, failure, fresh=stateful))
        if not debugging:
            list(self.excuses.try_saved())
        worker.complete(finding)
        return self._file(finding, failure, frozenset())

    @property
    def _new(self) -> list[Finding]:
        return [each for each in self.findings if not each.known]

    def _shrinker(
        self, failure: Failure, fresh: bool = False, started: float | None = None
    ) -> Shrinker:
        """One that never turns a new failure into a known one."""
        shrinker = Shrinker(self.worker, failure, fresh=fresh, started=started)
        shrinker.deadline = self._deadline
        shrinker.admits = lambda trial: (
            not self.excuses.covers(Failure(trial, shrinker.outcome(trial)))
        )
        return shrinker

    def _lookalike(self, failure: Failure) -> Finding | None:
        """The most specific finding whose symptom and conditions the failure has."""
        conditions = {each.name for each in self.worker.ask.conditions(failure.trial.case)}
        alike = [each for each in self._new if each.signature == failure.outcome.signature]
        covering = [
            each
            for each in alike
            if conditions >= set(each.needs) or _same_exception(each, failure)
        ]
        if not covering and self._left["shrink"] <= 0:
            covering = alike
        return max(covering, key=lambda each: len(each.needs), default=None)

    def _worth_a_look(self, alike: Finding, failure: Failure) -> bool:
        """Whether the failure needs more than that finding, and a look can be afforded."""
        if alike.cause in _UNSTEADY or _same_exception(alike, failure):
            return False
        if alike.kind == "crash" and self._crash_seconds > _SECONDS_FOR_CRASHES:
            return False
        if not self._spend("recheck", 1 + 9 * (alike.kind == "crash")):
            return False
        if alike.failures in _SECOND_LOOKS and not self.worker.spec.interpreted:
            return True
        bare = self._without(failure.trial, lambda name: name not in alike.needs)
        return self.worker.run(bare).symptom != alike.symptom and self._spend("strip")

    def _without(self, trial: Trial, unwanted: Callable[[str], bool]) -> Trial:
        names = [each.name for each in self.worker.ask.conditions(trial.case)]
        return replace(trial, case=self.worker.ask.strip(trial.case, list(filter(unwanted, names))))

    def _investigate(
        self, failure: Failure, history: list[Recipe], needs: frozenset[str]
    ) -> Finding:
        failure = on_its_own(self.worker, failure)
        if failure.outcome.symptom == LEAKS:  # twice the calls, so that a replay runs out too
            failure = replace(failure, trial=replace(failure.trial, before=history * 2))
            finding = failure.described(self.worker)
        elif repeatable := reproduce(self.worker, failure, history):
            first = None if self.excuses.is_saved(failure.trial) else failure
            finding = diagnose(self._smallest(*repeatable, needs), first)
        else:
            finding = unrepeatable(self.worker, failure)
        finding.script = _script(self.worker, finding)
        self.worker.complete(finding)
        return finding

    def _smallest(
        self, failure: Failure, fresh: bool, needs: frozenset[str], started: float | None = None
    ) -> Shrinker:
        """Shrink, and confirm in a new process that the result fails by itself."""
        shrinker = self._shrinker(failure, fresh, started)
        if self.excuses.is_saved(failure.trial):
            return shrinker
        if needs and any(each.symptom == failure.outcome.symptom for each in self._new[:-1]):
            # Keep what made it a new failure, or it would shrink into the earlier one.
            unknown = shrinker.admits
            shrinker.admits = lambda trial: (
                not shrinker.fails(self._without(trial, needs.__contains__)) and unknown(trial)
            )
        shrinker.shrink()
        if fresh or shrinker.best is failure:
            return shrinker
        small = shrinker.best.trial
        often = replace(small, repeats=REPEATS)  # a race may have become rarer on the way
        tries = [small] if failure.outcome.kind == "hang" else [small, often]
        for trial in tries if small.repeats == 1 else [often, often]:
            if confirmed := afresh(self.worker, trial, failure.outcome.symptom):
                shrinker.best = confirmed
                return shrinker
        if failure.outcome.kind == "hang":
            raise TooSlow
        return self._smallest(failure, True, needs, shrinker.started)

    def _file(self, finding: Finding, first: Failure, needs: frozenset[str]) -> Finding | None:
        twin = self.excuses.adopt(finding, first)
        if not twin.known:
            twin = next((each for each in self._new if _one_fault(each, finding)), finding)
            for key in {needs or frozenset(finding.needs), frozenset(finding.needs)}:
                self._by_needs.setdefault((finding.signature, key), twin)
        if twin is finding:
            self.findings.append(finding)
            return finding
        twin.failures += 1
        if not twin.known and twin.hazards and not set(finding.hazards) <= set(twin.hazards):
            self._hazards += finding.hazards[:1]
            twin.details.append(f"It also fails on {finding.smallest}.")
        return None

    def _spend(self, step: str, amount: int = 1) -> bool:
        self._left[step] -= amount
        return self._left[step] >= 0


def _one_fault(old: Finding, new: Finding) -> bool:
    """One stride that is used for two arguments is a hazard of each, with the same account."""
    same_account = old.explained and new.explained and old.headline == new.headline
    return old.covers(new) or (same_account and bool(old.hazards and new.hazards))


def _same_exception(finding: Finding, failure: Failure) -> bool:
    return bool(finding.signature.line) and same_words(finding.traceback, failure.outcome.trace)


def _script(worker: Worker, finding: Finding) -> str | None:
    # A script would have to run the kernel, or to use up the memory.
    if worker.spec.compiled_only or finding.symptom == LEAKS:
        return None
    if finding.cause in _UNSTEADY:
        worker.reset()
    call = finding.kind not in ("crash", "hang")
    return worker.extra(lambda: worker.ask.script(finding.trial, finding.headline, call))
