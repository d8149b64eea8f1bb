"""The cause of a failure that the case alone does not bring about."""

from __future__ import annotations

from dataclasses import replace

from oracle.core.results import (
    AFTER_A_CALL,
    INTERMITTENT,
    MATCHES,
    OTHER_DTYPE,
    OTHER_LAYOUT,
    OTHER_STREAM,
    PREVIOUS_CALL,
    RACE,
    REPEATED,
    SECOND_CALL,
    UNINITIALISED,
    Trial,
)
from oracle.engine.client import Worker
from oracle.engine.clues import Variation
from oracle.engine.messages import Cause
from oracle.engine.shrink import GLANCE, Failure, afresh

_STUDY = 20, 3.0  # rounds and seconds, as in GLANCE, for a close look
_DIFFERENCES = {
    SECOND_CALL: " with other contents",
    OTHER_LAYOUT: " with other strides",
    OTHER_DTYPE: " in another dtype",
}
_FEWEST_IN_A_ROW = 5  # wrong calls after right ones, to tell kept state from bad luck


def is_steady(trial: Trial) -> bool:
    """Whether it shows its failure in one call."""
    return trial.law not in (*AFTER_A_CALL, REPEATED) and not trial.before and trial.repeats == 1


def variation(worker: Worker, failure: Failure, *, closely: bool = False) -> Variation | None:
    """None for a failure that leaves no results to compare. A close look takes a new process."""
    outcome = failure.outcome
    if outcome.kind not in ("wrong value", "stray write") or outcome.symptom == OTHER_STREAM:
        return None
    if closely:
        worker.reset()
    limits = _STUDY if closely else GLANCE
    seen = worker.extra(lambda: worker.ask.variation(failure.trial, *limits))
    if closely:  # the calls may have left state behind
        worker.reset()
    return seen


def unsteady_cause(worker: Worker, failure: Failure, seen: Variation | None) -> Cause | None:
    """A race, kept state or, if the failure needs several calls, uninitialised memory."""
    trial = failure.trial
    if failure.outcome.symptom == OTHER_STREAM:  # its results vary too, for a known reason
        return None
    if seen and _sets_in(seen.wrong) and not is_steady(trial):
        return _kept_state(worker, trial)
    if seen and seen.varies:
        return race(seen, trial)
    if is_steady(trial):
        return None
    if seen and seen.follows_memory:
        return uninitialised(seen)
    single = replace(trial, law=MATCHES, before=[], repeats=1)
    if trial.repeats == 1 and trial.law != REPEATED:
        alone = seen.wrong[0] if seen else afresh(worker, single, failure.outcome.symptom)
        return None if alone else _kept_state(worker, trial)
    if seen and not any(seen.wrong):
        return race(seen, trial)
    wrong = seen.wrong if seen else _failures(worker, single)
    if all(wrong):
        return None
    if _sets_in(wrong):
        return _kept_state(worker, trial)
    if wrong[0] and not any(wrong[1:]):
        detail = f"The same call is right in the next {len(wrong) - 1}."
        return Cause(PREVIOUS_CALL, "Only the first such call in a process is wrong.", [detail])
    headline = f"The same inputs pass in some calls and fail in others: {_count(wrong, trial)}."
    return Cause(INTERMITTENT, headline)


def race(seen: Variation, trial: Trial) -> Cause:
    headline = "A race: the same call gives different results."
    detail = f"{_count(seen.wrong, trial)}, and what fresh memory holds does not decide which."
    if all(seen.wrong):
        detail = f"All of {len(seen.wrong)} calls failed, and differ with fresh memory alike."
    return Cause(RACE, headline, [detail])


def uninitialised(seen: Variation) -> Cause:
    detail = "The result is the same while fresh memory holds the same, and changes with it."
    if seen.right_with:
        detail += f" It is right when that holds {' or '.join(seen.right_with)}."
    return Cause(UNINITIALISED, "The kernel reads uninitialised memory.", [detail])


def _sets_in(wrong: list[bool]) -> bool:
    """Whether the first calls are right, and all later ones wrong."""
    return wrong == sorted(wrong) and not wrong[0] and sum(wrong) >= _FEWEST_IN_A_ROW


def _count(wrong: list[bool], trial: Trial) -> str:
    if any(wrong):
        return f"{sum(wrong)} of {len(wrong)} calls failed"
    return f"1 of at most {trial.repeats} calls failed" if trial.repeats > 1 else "Few calls fail"


def _failures(worker: Worker, single: Trial) -> list[bool]:
    """For a failure without results. Each crash costs a process, so a few are enough."""
    worker.reset()
    wrong: list[bool] = []
    while len(wrong) < 60 and sum(wrong) <= _FEWEST_IN_A_ROW:
        wrong.append(worker.run(single).status == "failed")
    return wrong


def _kept_state(worker: Worker, trial: Trial) -> Cause:
    if trial.before:
        earlier = f"a call on {worker.ask.describe(trial.before[-1])}"
        earlier += f", the last of {len(trial.before)}" if len(trial.before) > 1 else ""
    else:
        earlier = f"a call of the same shapes{_DIFFERENCES.get(trial.law, '')}"
    headline = "The result depends on the previous call: the kernel keeps state."
    return Cause(PREVIOUS_CALL, headline, [f"It fails after {earlier}."])
