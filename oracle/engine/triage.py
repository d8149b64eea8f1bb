"""Groups failures by cause, so that one fault neither floods the report nor hides the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from oracle.core.results import Finding, Recipe, Trial
from oracle.engine.diagnose import bare_finding, diagnose
from oracle.engine.shrink import Failure, Shrinker, afresh, reproduce
from oracle.engine.subject import Worker

MAX_FINDINGS = 10
# What each step may cost in all, for a kernel on hardware and for an interpreted one.
_BUDGETS = {"recheck": (200, 40), "strip": (30, 10), "shrink": (14, 8)}
_UNSTEADY = ("intermittent", "previous-call", "unrepeatable", "hang")
_SECOND_LOOKS = (10, 40)  # failures that are shrunk although they look like a known one


class TooSlow(Exception):
    """A call timed out, but smaller ones take seconds and do return: that is no hang."""


class Triage:
    """Failures with the same symptom that need the same conditions are taken to be one."""

    def __init__(
        self, worker: Worker, findings: list[Finding], known: Mapping[str, str] | None = None
    ) -> None:
        """`known` has the reason for each cause that is accepted."""
        self._reasons = known or {}
        self.worker = worker
        self.findings = findings
        interpreted = worker.subject.interpreted
        self._left = Counter({step: costs[interpreted] for step, costs in _BUDGETS.items()})
        self._by_needs: dict[tuple[str, frozenset[str]], Finding] = {}

    def avoid(self) -> list[str]:
        """Conditions to leave out of later cases, where their failures would only mask others."""
        hazards = [name for each in self.findings for name in each.hazards[:1]]
        costly = [
            each for each in self.findings if each.kind in ("crash", "hang") and not each.hazards
        ]
        return hazards + [name for each in costly for name in each.needs[:1]]

    def consider(self, failure: Failure, history: list[Recipe]) -> Finding | None:
        """Account for a failure. Returns its finding, if that is a new one."""
        known = self._lookalike(failure)
        if known and not self._worth_a_look(known, failure):
            known.failures += 1
            return None
        shrinker = Shrinker(self.worker, failure)
        needs: frozenset[str] = frozenset()
        if self.findings and failure.outcome.kind != "hang" and shrinker.fails(failure.trial):
            shrinker.strip()
            needs = frozenset(each["name"] for each in shrinker.needs())
            same = self._by_needs.get((failure.outcome.symptom, needs))
            if same and same.failures not in _SECOND_LOOKS:
                same.failures += 1
                return None
        if not self._spend("shrink") and known and not known.known:
            known.failures += 1
            return None
        finding = self._investigate(shrinker.best, history, needs)
        return self._file(finding, needs)

    def _lookalike(self, failure: Failure) -> Finding | None:
        """The most specific finding whose symptom and conditions the failure has."""
        conditions = {
            each["name"] for each in self.worker.ask("conditions", case=failure.trial.case)
        }
        alike = [each for each in self.findings if each.symptom == failure.outcome.symptom]
        covering = [each for each in alike if conditions >= set(each.needs)]
        if not covering and self._left["shrink"] <= 0:
            covering = [each for each in alike if not each.known]
        return max(covering, key=lambda each: len(each.needs), default=None)

    def _worth_a_look(self, known: Finding, failure: Failure) -> bool:
        """Whether the failure needs more than the known finding, and a look can be afforded."""
        if known.cause in _UNSTEADY or not self._spend("recheck", 1 + 9 * (known.kind == "crash")):
            return False
        if known.failures in _SECOND_LOOKS and not self.worker.subject.interpreted:
            return True
        bare = self._without(failure.trial, lambda name: name not in known.needs)
        return self.worker.run(bare).symptom != known.symptom and self._spend("strip")

    def _without(self, trial: Trial, unwanted: Callable[[str], bool]) -> Trial:
        names = [each["name"] for each in self.worker.ask("conditions", case=trial.case)]
        return replace(
            trial,
            case=self.worker.ask("strip", case=trial.case, unwanted=list(filter(unwanted, names))),
        )

    def _investigate(
        self, failure: Failure, history: list[Recipe], needs: frozenset[str]
    ) -> Finding:
        self.findings.append(bare_finding(failure))  # it stands if the run is cut short here
        if repeatable := reproduce(self.worker, failure, history):
            finding = diagnose(self._smallest(*repeatable, needs))
        else:
            finding = bare_finding(failure, self.worker.ask("describe", case=failure.trial.case))
            finding.cause = "unrepeatable"
            finding.details = [
                "It failed once, and not again in new processes: a race, or kept state."
            ]
        finding.digest = self.worker.ask("digest", case=finding.trial.case)
        finding.script = _script(self.worker, finding)
        self.worker.subject.settings.focus.keep(self.worker, finding)
        self.findings.pop()
        return finding

    def _smallest(self, failure: Failure, fresh: bool, needs: frozenset[str]) -> Shrinker:
        """Shrink, and confirm in a new process that the result fails by itself."""
        shrinker = Shrinker(self.worker, failure, fresh=fresh)
        if needs and any(each.symptom == failure.outcome.symptom for each in self.findings[:-1]):
            # Keep what made it a new failure, or it would shrink into the known one.
            shrinker.admits = lambda trial: (
                not shrinker.fails(self._without(trial, needs.__contains__))
            )
        shrinker.shrink()
        if fresh or shrinker.best is failure:
            return shrinker
        for _ in range(1 if shrinker.best.trial.repeats == 1 else 3):
            if confirmed := afresh(self.worker, shrinker.best.trial, failure.outcome.symptom):
                shrinker.best = confirmed
                return shrinker
        if failure.outcome.kind == "hang":
            self.findings.pop()
            raise TooSlow
        return self._smallest(failure, True, needs)

    def _file(self, finding: Finding, needs: frozenset[str]) -> Finding | None:
        finding.known = self._reasons.get(finding.cause)
        twin = next((each for each in self.findings if each.covers(finding)), None)
        for key in {needs or frozenset(finding.needs), frozenset(finding.needs)}:
            self._by_needs.setdefault((finding.symptom, key), twin or finding)
        if twin:
            twin.failures += 1
            return None
        self.findings.append(finding)
        return finding

    def _spend(self, step: str, amount: int = 1) -> bool:
        self._left[step] -= amount
        return self._left[step] >= 0


def _script(worker: Worker, finding: Finding) -> str | None:
    if worker.subject.compiled_only:  # a script would have to run the kernel
        return None
    if finding.cause in _UNSTEADY:
        worker.reset()
    call = finding.symptom not in ("crash", "hang")
    return worker.ask_extra(
        "script", trial=vars(finding.trial), headline=finding.headline, call=call
    )
