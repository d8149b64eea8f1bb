"""Makes a failure repeatable, and then as small as it will go."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeVar

from oracle.core.results import (
    AFTER_A_CALL,
    MATCHES,
    OTHER_STREAM,
    SECOND_CALL,
    STREAM_ORDER,
    Finding,
    Outcome,
    Recipe,
    Trial,
)
from oracle.engine.client import Worker
from oracle.engine.messages import Feature, Move, Stage

T = TypeVar("T")
REPEATS = 300
GLANCE = 6, 0.5  # rounds of three calls for a first look at whether results vary, and seconds
HANG_TIMEOUT = 2.0  # seconds; a hang that is found so is confirmed at the full timeout
_LOSSES = {"hang": 8, "crash": 60}  # attempts that may cost a worker
_FEW_REPEATS = 24  # enough to shrink a race that is not rare
SHRINK_SECONDS = 40
# Where each try costs a process or many calls, shrinking gets half, and all other tries end here.
COSTLY_SECONDS = 30
FINDING_SECONDS = 150  # from a failure to the last try for its finding, whatever a try costs


@dataclass(frozen=True)
class Failure:
    trial: Trial
    outcome: Outcome

    def described(self, worker: Worker) -> Finding:
        """The bare facts, with the case in words."""
        return Finding.of(self.trial, self.outcome, worker.ask.describe(self.trial.case))


class Shrinker:
    """Looks for smaller trials with the same symptom, within a budget of attempts and of time.

    With `fresh`, each attempt gets a new process: the failure depends on the calls before it.
    The time counts from `started`. The shrinkers of one finding share a `deadline`.
    """

    def __init__(
        self, worker: Worker, failure: Failure, *, fresh: bool = False, started: float | None = None
    ) -> None:
        self.worker = worker
        self.best = failure
        self.fresh = fresh
        self.admits: Callable[[Trial], bool] = lambda trial: True
        self._outcomes: dict[str, Outcome] = {}
        self._left: set[str] = set()  # taking out one condition may bring back another
        self._attempts = 200 if fresh else 1500
        self._losses = dict(_LOSSES)
        self.started = started or time.monotonic()
        self.deadline = self.started + FINDING_SECONDS

    @property
    def costly(self) -> bool:
        return self.fresh or self.best.trial.repeats > 1 or self.best.outcome.kind == "crash"

    @property
    def can_try(self) -> bool:
        if self.best.outcome.kind == "hang":  # or each try would cost the whole timeout
            return self.worker.retries_hangs
        now = time.monotonic()
        return now < self.deadline and not (self.costly and now > self.started + COSTLY_SECONDS)

    def outcome(self, trial: Trial) -> Outcome:
        key = _key(trial)
        if key not in self._outcomes:
            if not self.can_try:
                return Outcome("refused", "there is no time to try it")
            if self.fresh:
                self.worker.reset()
            self._attempts -= 1
            hangs = self.best.outcome.kind == "hang"
            timeout = min(HANG_TIMEOUT, self.worker.spec.settings.timeout) if hangs else None
            self._outcomes[key] = self.worker.run(trial, timeout)
            if (kind := self._outcomes[key].kind) in self._losses:
                self._losses[kind] -= 1
        return self._outcomes[key]

    def with_case(self, case: Recipe) -> Trial:
        return replace(self.best.trial, case=case)

    def passes(self, case: Recipe) -> bool:
        return self.outcome(self.with_case(case)).status == "passed"

    def fails(self, trial: Trial) -> bool:
        return self.outcome(trial).signature == self.best.outcome.signature

    def needs(self) -> list[Feature]:
        """The conditions without any one of which the best failure goes away."""
        conditions = self.worker.ask.conditions(self.best.trial.case)
        return [each for each in conditions if each.without and self._spares(each.without)]

    def _spares(self, case: Recipe) -> bool:
        """A case that gets past the line that raised is spared, whatever fault it meets next."""
        outcome, raises = self.outcome(self.with_case(case)), self.best.outcome.kind == "exception"
        past = raises and outcome.status == "failed" and outcome.kind != "exception"
        return past or outcome.status == "passed"

    def strip(self) -> None:
        """Only take out what the failure does not need."""
        self._shrink(up_to=Stage.PLAINER)

    def simplify_values(self) -> None:
        """Keep the sizes and the conditions."""
        self._follow(Move(Stage.PLAINER))

    def shrink(self) -> None:
        self._shrink(up_to=Stage.OTHER_VALUES)
        for index in range(len(self.best.trial.before)):
            self._shrink_earlier(index)

    def _shrink(self, up_to: Stage) -> None:
        """Take each move as far as it goes, and go round until none gains anything.

        Other values seldom gain more than a token, so they are tried only when all else is stuck.
        """
        start = None
        while start is not self.best:
            start = self.best
            laws = takewhile(self.best.trial.law.__ne__, (MATCHES, SECOND_CALL))
            self._adopt_first(replace(self.best.trial, law=law) for law in laws)
            for move in self.worker.ask.moves(self.best.trial.case):
                gained = start is not self.best
                if move.stage > up_to or (move.stage == Stage.OTHER_VALUES and gained):
                    break
                self._follow(move)

    def _follow(self, move: Move) -> None:
        while self._adopt_first(map(self.with_case, self._simpler(self.best.trial.case, move))):
            pass

    def _shrink_earlier(self, index: int) -> None:
        def with_earlier(case: Recipe) -> Trial:
            before = self.best.trial.before
            return replace(self.best.trial, before=[*before[:index], case, *before[index + 1 :]])

        for move in self.worker.ask.moves(self.best.trial.before[index]):
            while self._adopt_first(
                map(with_earlier, self._simpler(self.best.trial.before[index], move))
            ):
                pass

    def _simpler(self, case: Recipe, move: Move) -> list[Recipe]:
        return [] if self.spent else self.worker.ask.simpler(case, move)

    @property
    def spent(self) -> bool:
        gigabytes = self.best.trial.case.get("repeated_past")
        seconds = SHRINK_SECONDS / (2 if self.costly or gigabytes else 1)
        late = time.monotonic() > min(self.started + seconds, self.deadline)
        return late or min(self._attempts, *self._losses.values()) <= 0

    def _adopt_first(self, trials: Iterator[Trial]) -> bool:
        for trial in trials:
            if self.spent:
                return False
            if _unseeded(trial) not in self._left and self.fails(trial) and self.admits(trial):
                self._left.add(_unseeded(self.best.trial))
                self.best = Failure(trial, self.outcome(trial))
                return True
        return False


def _key(trial: Trial) -> str:
    return json.dumps(vars(trial), sort_keys=True)


def _unseeded(trial: Trial) -> str:
    return _key(replace(trial, case=trial.case | {"seed": 0}))


def on_its_own(worker: Worker, failure: Failure) -> Failure:
    """The call that failed in a law of several, if it needs none of those before it."""
    trial = failure.trial
    if trial.law not in AFTER_A_CALL or failure.outcome.kind in ("crash", "hang"):
        return failure
    case = worker.extra(lambda: worker.ask.culprit(trial))
    worker.reset()
    alone = case and afresh(worker, replace(trial, law=MATCHES, case=case), failure.outcome.symptom)
    return alone or failure


def afresh(worker: Worker, trial: Trial, symptom: str) -> Failure | None:
    """The failure, if the trial shows it in a new process."""
    if worker.history:
        worker.reset()
    outcome = worker.run(trial)
    return Failure(trial, outcome) if outcome.symptom == symptom else None


def reproduce(worker: Worker, seen: Failure, history: list[Recipe]) -> tuple[Failure, bool] | None:
    """A trial that fails by itself in a new process, and whether it needs a new one each time."""
    trial, symptom = seen.trial, seen.outcome.symptom
    if seen.outcome.kind == "hang":
        return seen, False
    if gated := _on_the_wrong_stream(worker, seen):
        return gated, False
    first = afresh(worker, trial, symptom)
    again = 1 if seen.outcome.kind == "crash" else 3  # each crash costs a process
    if first and all(worker.run(trial).symptom == symptom for _ in range(again)):
        after_a_call = trial.law in AFTER_A_CALL
        return first, after_a_call and not afresh(worker, replace(trial, law=MATCHES), symptom)
    if not first and _follows_memory(worker, seen):  # no earlier call need be sought for that
        return None
    deadline = time.monotonic() + COSTLY_SECONDS
    for law in () if first else _until(deadline, AFTER_A_CALL):
        second = afresh(worker, replace(trial, law=law), symptom)
        if second and afresh(worker, second.trial, symptom):
            return second, True
    if rare := afresh(worker, replace(trial, repeats=REPEATS), symptom):
        few = replace(trial, repeats=_FEW_REPEATS)
        if all(worker.run(few).symptom == symptom for _ in range(again)):
            return replace(rare, trial=few), False
        return rare, all(worker.run(rare.trial).symptom != symptom for _ in range(2))
    if first:
        return first, True
    earlier = history[-1:], history[:1], history[-8:], history[-400:]
    for before in _until(deadline, earlier) if history else ():
        if later := afresh(worker, replace(trial, before=before), symptom):
            return _fewest_before(worker, later, deadline), True
    return None


def _until(deadline: float, options: Sequence[T]) -> Iterator[T]:
    """The first in any case, and the others while there is time."""
    yield options[0]
    yield from takewhile(lambda _: time.monotonic() < deadline, options[1:])


def _follows_memory(worker: Worker, failure: Failure) -> bool:
    if failure.outcome.kind != "wrong value":
        return False
    seen = worker.extra(lambda: worker.ask.variation(failure.trial, *GLANCE))
    return bool(seen and seen.follows_memory)


def _on_the_wrong_stream(worker: Worker, seen: Failure) -> Failure | None:
    """Such a kernel fails under any law by bad luck, and under "stream order" by design."""
    if seen.outcome.kind != "wrong value" or worker.spec.on_cpu:
        return None
    trial = replace(seen.trial, law=STREAM_ORDER)
    outcome = seen.outcome if trial == seen.trial else worker.run(trial)
    return Failure(trial, outcome) if outcome.symptom == OTHER_STREAM else None


def _fewest_before(worker: Worker, failure: Failure, deadline: float) -> Failure:
    """Halve the earlier calls while one half is enough."""
    while len(before := failure.trial.before) > 1 and time.monotonic() < deadline:
        halves = (before[len(before) // 2 :], before[: len(before) // 2])
        tries = (
            afresh(worker, replace(failure.trial, before=h), failure.outcome.symptom)
            for h in halves
        )
        if not (shorter := next(filter(None, tries), None)):
            break
        failure = shorter
    return failure
