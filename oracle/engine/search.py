"""The one loop that judges a kernel. A subclass is its source of trials."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from oracle.core.results import NO_SHARE, KernelReport, Mode, Outcome, Recipe, Trial, Verdict
from oracle.declare import UsageError
from oracle.engine import verdict
from oracle.engine.client import Worker
from oracle.engine.listener import Listener
from oracle.engine.messages import Outline
from oracle.engine.shrink import Failure
from oracle.engine.triage import MAX_FINDINGS, TooSlow, Triage
from oracle.engine.tuning import Configurations
from oracle.engine.verdict import COMPILED_ONLY, NO_HARDWARE, CannotRun, tally, told_anything

MAX_LOSSES = {"crash": 60, "hang": 12}
_GIVE_UP_REFUSED = 200  # planned cases, all refused
_MAX_REASONS = 20
_FAIR_SAMPLE = 32  # cases
_TRIALS_TO_SHOW_MODE = 24
Ending = tuple[Verdict, str | None]


class Attempt(NamedTuple):
    """A trial that has been run. `history` is what its process had run before."""

    trial: Trial
    outcome: Outcome
    history: list[Recipe]
    at: int = 0  # the index in the plan
    replaced: Sequence[str] = ()  # why the cases that it stands in for were refused
    extra: bool = False  # to the plan: it counts only if the run ends with it, so shards add up
    goal: str | None = None  # that it was drawn for
    saved: bool = False  # it has been shrunk already
    printed: str = ""  # by the kernel, if that is to be shown


Attempts = Generator[Attempt, None, None]


class Search(ABC):
    """Counts each attempt, looks into those that fail, and keeps the kernel's report up to date.

    `worker` looks into failures, so it need never start for a kernel that passes. After its plan,
    the search goes on until `seconds` have passed.
    """

    most_findings = MAX_FINDINGS

    def __init__(
        self, worker: Worker, report: KernelReport, listener: Listener, seconds: float = 0
    ) -> None:
        self.worker = worker
        self.report = report
        self.listener = listener
        self.settings = worker.spec.settings
        self.outline = Outline()
        self.configurations = Configurations(report)
        self.losses = dict.fromkeys(MAX_LOSSES, 0)
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._reached: set[str] = set()
        self._first_refused = 0
        self._mode_shown = False

    @abstractmethod
    def attempts(self) -> Attempts:
        """Run the trials. It is called again if one shows that the kernel is not on hardware."""

    def run(self) -> None:
        ending: Ending = "incomplete", "the search was cut short"
        verdict.give(self.report, *ending)
        try:
            ending = self._loop()
        except TooSlow:
            ending = "incomplete", "it is too slow to finish a large case in time; raise --timeout"
        except CannotRun as error:
            ending = "not_run", str(error)
        finally:
            verdict.give(self.report, *ending)
            self.report.seconds = round(time.monotonic() - self._started, 2)

    def _loop(self) -> Ending:
        self.triage = Triage(self.worker, self.report)  # its budget depends on the mode
        with contextlib.closing(self.attempts()) as attempts:
            for attempt in attempts:
                if mode := attempt.outcome.other_mode or self._hidden_mode(attempt.outcome):
                    break
                self._record(attempt)
                if reason := self._reason_to_stop():
                    return self._short_of_a_pass(reason)
            else:
                self.report.no_longer_failing = self.triage.excuses.gone()
                return self._conclusion()
        self.note_mode(mode)
        self.worker.switch_to(mode)
        return self._loop()

    # For the sources.

    def note_mode(self, mode: Mode) -> None:
        self.report.mode = mode
        if self.settings.require_hardware:
            raise CannotRun(NO_HARDWARE)

    def begin(self, outline: Outline) -> Attempts:
        """Adopt the outline, and run the cases of the known failures and those of earlier runs."""
        self.outline, report, law = outline, self.report, self.settings.law
        report.waived, report.untested = list(outline.waived), list(outline.untested)
        report.not_applicable = list(outline.not_applicable)
        for trial, outcome in self.triage.excuses.try_saved():
            if outcome.other_mode or law in (None, trial.law):
                yield Attempt(trial, outcome, [], extra=True)
        for trial in self.listener.earlier(report):
            # A law that is never drawn has no pytest test, so the first law's test takes its cases.
            owner = trial.law if trial.law in outline.laws else outline.laws[0]
            if law in (None, owner) and self._is_valid(trial):
                yield extra_attempt(self.worker, trial)

    def attempt(self, trial: Trial, index: int = 0) -> Attempt:
        history = self.worker.history[:]
        return Attempt(trial, self.worker.run(trial), history, index)

    def share(self, total: int, block: int = 1, lap: int = 0) -> list[range]:
        """This shard's blocks of indices. Each lap has `total` new indices."""
        number, shards = self.settings.part
        indices = range(lap * total, (lap + 1) * total)
        return [indices[at : at + block] for at in range(0, total, block)[number - 1 :: shards]]

    def overtime(self, total: int, block: int = 1) -> Iterator[Iterator[int]]:
        """This shard's blocks of the later laps, for as long as there is time."""
        if self.share(total, block) and self.report.cases:
            laps = (each for lap in itertools.count(1) for each in self.share(total, block, lap))
            for each in itertools.takewhile(self.in_time, laps):
                yield itertools.takewhile(self.in_time, each)

    def indices(self, total: int) -> Iterator[int]:
        """For a source that runs one trial at a time: its share, and then its overtime."""
        share = self.share(total)
        self.listener.planned(self.report, len(share))
        for index in itertools.chain.from_iterable(itertools.chain(share, self.overtime(total))):
            yield index
            self.listener.advanced(self.report)

    def in_time(self, _: object = None) -> bool:
        return time.monotonic() < self._deadline

    def unmet(self) -> list[str]:
        required = self.outline.required if self._has_main_law else ()
        promised = [
            x for x, law in self.outline.promised.items() if self.settings.law in (None, law)
        ]
        return [goal for goal in (*required, *promised) if goal not in self._reached]

    def shortfall(self) -> str | None:
        """Why the attempts, of which none failed, are not enough for a pass."""
        report = self.report
        if not told_anything(report):
            return verdict.why_unjudged(report)
        if report.vacuous == report.cases:
            return "under these `numerics` every bound was too wide to tell anything"
        # A small shard, or a lesser law, leaves the share that was judged to the whole run.
        fair = self.settings.part[1] == 1 or report.planned >= _FAIR_SAMPLE
        if report.judged_too_few and fair and self._has_main_law:
            return verdict.why_too_few(report)
        return f"no case was judged with {', '.join(self.unmet())}" if self.unmet() else None

    @property
    def _has_main_law(self) -> bool:
        return self.settings.law in (None, *self.outline.laws[:1])

    def _is_valid(self, trial: Trial) -> bool:
        """A saved case that has been edited into something invalid is named, and left out."""
        try:
            for case in (*trial.before, trial.case):
                self.worker.ask.validate(case)
        except UsageError as error:
            note = "oracle: a saved case of %s is invalid, and is not run: %s"
            logging.getLogger("oracle").warning(note, self.report.name, error)
            return False
        return True

    def _hidden_mode(self, outcome: Outcome) -> Mode | None:
        """Asked once, of a kernel that raises before any call has shown how it runs."""
        hidden = outcome.kind == "exception" and not self._mode_shown
        self._mode_shown |= hidden or outcome.informative
        return (
            mode_of(self.worker) if hidden and self.worker.ask.has_interpreted_kernels() else None
        )

    def _record(self, attempt: Attempt) -> None:
        report, outcome = self.report, attempt.outcome
        if attempt.printed:
            report.printed = attempt.printed
            self.listener.printed(report, attempt.printed)
        report.sources |= {x: y for x, y in outcome.sources.items() if x not in report.sources}
        report.compiled_for = sorted({*report.compiled_for, *outcome.compiled_for})
        self._reached.update(x for x in outcome.reached if not attempt.extra or x == attempt.goal)
        report.reached = [goal for goal in self.outline.goals if goal in self._reached]
        report.not_reached = [goal for goal in self.outline.goals if goal not in self._reached]
        self.configurations.record(attempt.trial, outcome)
        if not attempt.extra:
            refusal = [outcome.message] if outcome.status == "refused" else []
            self._count_refusals([*attempt.replaced, *refusal])
            tally(report, attempt.trial, outcome)
        if outcome.status == "failed":
            self._investigate(attempt)

    def _count_refusals(self, reasons: list[str]) -> None:
        refused = self.report.refused
        self.report.planned += 1
        self._first_refused += bool(reasons)
        self.report.refused_share = round(self._first_refused / self.report.planned, 4)
        for reason in reasons:
            reason = reason if reason in refused or len(refused) < _MAX_REASONS else "other"
            refused[reason] = refused.get(reason, 0) + 1

    def _investigate(self, attempt: Attempt) -> None:
        report, outcome = self.report, attempt.outcome
        if outcome.kind in self.losses:
            self.losses[outcome.kind] += 1
        seconds = round(time.monotonic() - self._started, 2)
        failure = Failure(outcome.pin(attempt.trial), outcome)
        if attempt.saved:
            finding = self.triage.consider_saved(failure)
        else:
            if not report.findings and not self.triage.excuses:
                self.listener.failing(report, outcome.message)
            finding = self.triage.consider(failure, attempt.history)
        if finding:
            if attempt.extra and self._reason_to_stop():
                tally(report, attempt.trial, outcome)
            finding.after_cases, finding.after_seconds = report.cases, seconds
            finding.index = attempt.at
            self.listener.found(report, finding)

    def _reason_to_stop(self) -> str | None:
        report, most = self.report, 1 if self.settings.fail_fast else self.most_findings
        if len(report.unexpected) >= most:
            return "stopped at the first finding" if most == 1 else f"stopped at {most} findings"
        for kind, most in MAX_LOSSES.items():
            if self.losses[kind] >= most:
                return f"stopped after {most} cases that ended in a {kind}"
        if report.planned >= _GIVE_UP_REFUSED and not told_anything(report):
            return verdict.why_unjudged(report)
        return None

    def _conclusion(self) -> Ending:
        if self.report.unexpected:
            return "fail", None
        if reason := self.shortfall() if self.report.planned else NO_SHARE:
            return self._short_of_a_pass(reason)
        if self.report.mode == "compiled only" and not self.settings.compile_only:
            return "not_run", COMPILED_ONLY
        return "pass", None

    def _short_of_a_pass(self, reason: str) -> Ending:
        return "incomplete" if told_anything(self.report) else "not_run", reason


def extra_attempt(worker: Worker, trial: Trial, index: int = 0) -> Attempt:
    """Run a trial that is no part of the plan."""
    history = worker.history[:]
    return Attempt(trial, worker.run(trial), history, index, extra=True)


def mode_of(worker: Worker) -> Mode | None:
    """How the kernel runs if not on hardware, as its first cases show."""
    spec, failed = worker.spec, False
    if not spec.on_cpu or spec.interpreted or spec.compiled_only:
        return None
    for index in range(_TRIALS_TO_SHOW_MODE):
        outcome = worker.run(worker.ask.draw(index, index % 2), min(spec.settings.timeout, 10))
        if outcome.other_mode or outcome.informative or outcome.kind == "hang":
            return outcome.other_mode
        failed |= outcome.kind == "exception" or outcome.status == "refused"
    # It never comes to a launch, so the kind of kernel that its file holds must tell.
    return "interpreted" if failed and worker.ask.has_interpreted_kernels() else None
