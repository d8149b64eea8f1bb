"""Decides of each failing case whether a known failure covers it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from oracle.core.results import (
    NOT_ALWAYS,
    RACE,
    UNINITIALISED,
    Finding,
    KernelReport,
    Outcome,
    Signature,
    Trial,
    slug,
)
from oracle.declare import UsageError
from oracle.engine import when
from oracle.engine.causes import NARROW, clues_to, coarser, own_cause
from oracle.engine.client import Worker
from oracle.engine.known import Accepted
from oracle.engine.messages import Cause
from oracle.engine.needs import GARBAGE
from oracle.engine.shrink import Failure, Shrinker
from oracle.engine.unsteady import variation


@dataclass
class _Claim:
    """An entry, and what this run has seen of its failure."""

    entry: Accepted
    signature: Signature | None = None  # so that it covers the exceptions of one line only
    finding: Finding | None = None
    forms: list[Finding] = field(default_factory=list)  # each diagnosis that gave its cause
    confirmed: set[str] = field(default_factory=set)  # traits of the cases that were explained
    general: bool | None = None  # whether its op has no account of it; None until that is asked
    mended: bool = False  # its saved case passes
    foreseen: dict[str, Failure | bool] = field(default_factory=dict)

    def key(self, failure: Failure) -> str:
        """What was foreseen of a failure stands until the entry gets another form."""
        return f"{len(self.forms)} {failure.trial}"


class Excuses:
    """An entry with a broad cause takes the failures that meet its conditions.

    One with a named cause takes those that need what its finding needs, and can be explained so.
    """

    def __init__(self, worker: Worker, report: KernelReport) -> None:
        self.worker = worker
        self.report = report
        self._tried = False
        self._claims = [_Claim(entry) for entry in worker.spec.known.of(report)]

    def __bool__(self) -> bool:
        return bool(self._claims)

    def try_saved(self) -> Iterator[tuple[Trial, Outcome]]:
        """Run the entries' own cases, unless that has been done."""
        tried, self._tried = self._tried, True
        for claim in () if tried else self._claims:
            if trial := claim.entry.trial:
                try:
                    self.worker.ask.validate(trial.case)
                except UsageError as error:
                    raise UsageError(f"{claim.entry.case} is not a valid case: {error}") from None
                outcome = self.worker.run(trial)
                claim.mended = outcome.status == "passed"
                if outcome.status == "failed" and outcome.signature.line:
                    claim.signature = outcome.signature
                yield trial, outcome

    def is_saved(self, trial: Trial) -> bool:
        return any(trial == claim.entry.trial for claim in self._claims)

    def gone(self) -> list[str]:
        """The causes whose saved cases were run and passed, and that took no other case."""
        mended = {each.entry.cause for each in self._claims if each.mended}
        return sorted(mended - {each.cause for each in self.report.findings})

    def take(self, failure: Failure) -> Failure | Finding | None:
        """What is left of the failure if it is not known; else its finding, if that is new."""
        features = self._features(failure.trial) if self._claims else set()
        for claim in self._claims:
            if (needs := self._needs(claim, failure, features)) is None:
                continue
            traits = when.traits(failure.trial.case, features)
            holds = claim.foreseen.pop(claim.key(failure), None)
            if holds is None:
                holds = self._holds(claim, failure, needs, traits)
            if isinstance(holds, Failure):
                return self.take(holds)
            if not holds and not traits <= claim.confirmed:
                continue
            if claim.finding:
                claim.confirmed |= traits
                claim.finding.failures += 1
                return None
            finding = failure.described(self.worker)
            finding.needs = needs
            self.worker.complete(finding)
            self.report.findings.append(self._accept(claim, finding))
            return finding
        return failure

    def foresee(self, failure: Failure, worker: Worker) -> bool:
        """Do the work of `take` beforehand, in another thread. False if no entry has any."""
        ahead = copy.copy(self)
        ahead.worker = worker
        features = ahead._features(failure.trial)
        for claim in self._claims:
            if claim.finding and (needs := self._needs(claim, failure, features)) is not None:
                key, traits = claim.key(failure), when.traits(failure.trial.case, features)
                claim.foreseen[key] = ahead._holds(claim, failure, needs, traits)
                return True
        return False

    def _holds(
        self, claim: _Claim, failure: Failure, needs: list[str], traits: set[str]
    ) -> Failure | bool:
        """The failure that is left without the entry's needs, or else whether the entry fits."""
        if needs and (rest := self._without(failure, needs)):
            return rest
        return not claim.finding or traits <= claim.confirmed or self._explained(claim, failure)

    def covers(self, failure: Failure) -> bool:
        """Whether a new failure would be a known one if it were shrunk to this."""
        features = self._features(failure.trial) if self._claims else set()
        return any(
            self._needs(claim, failure, features) is not None and self._explained(claim, failure)
            for claim in self._claims
        )

    def adopt(self, finding: Finding, first: Failure) -> Finding:
        """Mark a diagnosed failure if it is known. Gives the finding that it counts under."""
        features = self._features(first.trial) if self._claims else set()
        for claim in self._claims:
            admitted = self._admits(claim, first, features)
            if admitted and self._names(claim.entry, finding, first, features):
                claim.forms.append(finding)
                claim.confirmed |= when.traits(finding.trial.case, finding.needs)
                return claim.finding or self._accept(claim, finding)
        if any(claim.entry.cause == finding.cause for claim in self._claims):
            finding.details.append("A known failure has this cause, but does not describe this.")
        return finding

    def _names(self, entry: Accepted, finding: Finding, first: Failure, features: set[str]) -> bool:
        """An entry's cause may also say less than the finding's does."""
        if _includes(entry.cause, finding.cause) or entry.cause in map(slug, finding.needs):
            return True
        if entry.cause == NARROW and not finding.explained and finding.symptom == "wrong-value":
            # Whoever listed it has decided what the search leaves in doubt.
            finding.explained = bool(
                coarser(self.worker, replace(first, trial=finding.trial), first)
            )
            return finding.explained
        return entry.needs(first.outcome, features) is not None

    def _accept(self, claim: _Claim, finding: Finding) -> Finding:
        entry = claim.entry
        finding.cause, finding.known, finding.terms = entry.cause, entry.reason, entry.terms
        claim.finding, claim.signature = finding, finding.signature
        return finding

    def _needs(self, claim: _Claim, failure: Failure, features: set[str]) -> list[str] | None:
        """What the entry's failure needs, if this one looks like it."""
        if not self._admits(claim, failure, features):
            return None
        if (needs := claim.entry.needs(failure.outcome, features)) is not None:
            return needs
        alike = (each for each in claim.forms if each.signature == failure.outcome.signature)
        return next((each.needs for each in alike if features >= set(each.needs)), None)

    def _admits(self, claim: _Claim, failure: Failure, features: set[str]) -> bool:
        entry, outcome = claim.entry, failure.outcome
        if claim.mended and entry.by_case_alone:
            return False
        if claim.signature and claim.signature.line != outcome.signature.line:
            return False
        return entry.describes(failure.trial.case, features, f"{outcome.message}\n{outcome.trace}")

    def _explained(self, claim: _Claim, failure: Failure) -> bool:
        """Whether the entry's explanation holds of this very case. A smaller one would not do."""
        if claim.entry.broad or not any(each.explained for each in claim.forms):
            return True
        if any(claim.entry.cause in map(slug, each.needs) for each in claim.forms):
            return True  # that it needs the hazard is the cause
        if claim.entry.cause == NARROW:  # on a long case the bound need not tell
            trials = [claim.forms[0].trial, failure.trial]
            if self.worker.extra(lambda: self.worker.ask.coarser(trials)):
                return True
        if claim.entry.cause in (RACE, UNINITIALISED) and (seen := variation(self.worker, failure)):
            rare = not any(seen.wrong)  # it has just failed, and now passes
            return seen.varies or rare if claim.entry.cause == RACE else seen.follows_memory
        if self._shows_by_itself(claim.entry.cause, failure):
            return True
        first = replace(failure, trial=claim.forms[0].trial)
        if claim.general is None:
            claim.general = not own_cause(self.worker, first)
        cause = own_cause(self.worker, failure)
        if not cause and claim.general:
            cause = clues_to(self.worker, failure, first).cause
        if not cause and any(each.needs for each in claim.forms):
            cause = self._cause_with_plainer_values(failure)
        return cause is not None and cause.id == claim.entry.cause

    def _shows_by_itself(self, listed: str, failure: Failure) -> bool:
        """Whether the failing call alone gives this cause. Experiments cost dozens of its size."""
        if failure.outcome.symptom != "wrong-value":
            return False
        cause = own_cause(self.worker, failure, experiments=False)
        return cause is not None and cause.id == listed

    def _cause_with_plainer_values(self, failure: Failure) -> Cause | None:
        """Extreme values, or NaN in what a known fault reads, can leave no account that fits.

        The sizes and features stay, so a second fault that turns on those spoils this one too.
        """
        worker, shrinker = self.worker, Shrinker(self.worker, failure)
        stale = [x.name for x in worker.ask.conditions(failure.trial.case) if x.waiver in GARBAGE]
        finite = shrinker.with_case(worker.ask.strip(failure.trial.case, stale))
        if stale and shrinker.fails(finite):
            shrinker.best = Failure(finite, shrinker.outcome(finite))
        shrinker.simplify_values()
        return None if shrinker.best is failure else own_cause(worker, shrinker.best)

    def _without(self, failure: Failure, needs: list[str]) -> Failure | None:
        """The failure that is left without these features."""
        case = self.worker.ask.strip(failure.trial.case, needs)
        trial = replace(failure.trial, case=case)
        if set(needs) <= self._features(trial):  # the kernel takes no case without them
            return None
        outcome = self.worker.run(trial)
        return Failure(trial, outcome) if outcome.status == "failed" else None

    def _features(self, trial: Trial) -> set[str]:
        return {each.name for each in self.worker.ask.conditions(trial.case)}


def _includes(listed: str, found: str) -> bool:
    """A cause that says only that a case does not always fail includes those that say why."""
    return listed == found or (listed in NOT_ALWAYS and found in (RACE, UNINITIALISED))
