"""Sees to it that every `triton.autotune` configuration is judged, and names the wrong one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from oracle.core.results import Finding, KernelReport, Outcome, Trial
from oracle.engine.shrink import Shrinker
from oracle.runtimes.autotune import BENCHMARKED

_LEAST_CASES = 3  # for each configuration
_MOST_COMPARED = 12  # of a tuner's other configurations
_MOST_NAMED = 4


class Configurations:
    """Counts the cases of each configuration in the kernel's report."""

    def __init__(self, report: KernelReport) -> None:
        self._counts = report.configurations
        self._notes = report.notes
        self._open_to: dict[str, list[Trial]] = {}  # the first and last trials that it could run
        self._obstacles: dict[str, str] = {}

    def record(self, trial: Trial, outcome: Outcome) -> None:
        judged = outcome.status == "failed" or outcome.informative
        for name, state in outcome.configurations.items():
            if name == BENCHMARKED:
                continue
            self._counts[name] = self._counts.get(name, 0) + (judged and state == "run")
            if state == "offered" and outcome.informative and not trial.autotune:
                trials = self._open_to.setdefault(name, [])
                trials.append(trial)
                del trials[1 : 1 - _LEAST_CASES]
            elif state == "cannot be launched":
                self._obstacles[name] = state
            elif state == "pruned":
                self._obstacles.setdefault(name, state)

    def owed(self) -> list[Trial]:
        """Trials for the configurations that have had too few turns."""
        return [
            replace(trial, autotune=[name])
            for name, trials in self._open_to.items()
            for trial in trials[self._counts[name] :]
        ]

    def conclude(self) -> str | None:
        """Note those that no tuner could have chosen. Any other that was not judged bars a pass."""
        unjudged = {name: self._why_unjudged(name) for name, n in self._counts.items() if not n}
        for why in ("pruned", "cannot be launched"):
            if names := [name for name in unjudged if unjudged[name] == why]:
                self._notes.append(f"autotune configurations not judged ({why}): {_listed(names)}")
        missed = [name for name, why in unjudged.items() if not why]
        return f"no case was judged in the configuration {_listed(missed)}" if missed else None

    def _why_unjudged(self, name: str) -> str | None:
        why = self._obstacles.get(name)
        return None if why == "pruned" and name in self._open_to else why


def blame(shrinker: Shrinker, finding: Finding) -> None:
    """Say so, if the failure goes away without the benchmark or in another configuration."""
    trial = shrinker.best.trial
    if BENCHMARKED in trial.autotune and _passes(shrinker, BENCHMARKED):
        finding.details = [shrinker.best.outcome.message]
        finding.cause, finding.explained, finding.remedy = "autotune-in-place", True, None
        finding.headline = (
            "The first call for each key is wrong: the autotuner's benchmark runs the kernel many"
            " times on its own results. Name them in `restore_value` or `reset_to_zero`."
        )
        return
    for name in trial.autotune:
        others = dict(_other_verdicts(shrinker, name))
        if passing := sum(others.values()):
            wrong = [name, *(each for each, passes in others.items() if not passes)]
            finding.details.insert(0, finding.headline)
            finding.headline = (
                f"It fails in the autotune configuration {_listed(wrong)},"
                f" and passes in {passing} other{'s' * (passing > 1)}."
            )
            if not finding.explained and not finding.hazards:
                finding.cause, finding.explained = "autotune-configuration", True
                finding.remedy = finding.when = None
            return


def _other_verdicts(shrinker: Shrinker, name: str) -> Iterator[tuple[str, bool]]:
    """Whether the case passes in each other configuration of the same tuner."""
    states, tuner = shrinker.best.outcome.configurations, name.partition("(")[0] + "("
    others = [x for x in states if x.startswith(tuner) and states[x] == "offered"]
    for other in others[:_MOST_COMPARED] if states.get(name) == "run" else ():
        outcome = _instead(shrinker, name, other)
        if outcome.configurations.get(other) == "run":
            yield other, outcome.status == "passed"


def _passes(shrinker: Shrinker, without: str) -> bool:
    return _instead(shrinker, without).status == "passed"


def _instead(shrinker: Shrinker, old: str, *new: str) -> Outcome:
    trial = shrinker.best.trial
    return shrinker.outcome(
        replace(trial, autotune=[*(x for x in trial.autotune if x != old), *new])
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return " and ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
