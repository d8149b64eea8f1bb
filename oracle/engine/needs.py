"""Tests what a shrunk failure seems to need on other cases, before a feature takes the blame."""

from __future__ import annotations

import re

from oracle.core.results import Trial
from oracle.engine.causes import own_cause
from oracle.engine.messages import Cause, Feature
from oracle.engine.shrink import Failure, Shrinker, afresh

# These move the data and leave its values, so no other values could fail without them.
PLACES = (
    "dense_inputs",
    "same_kv_strides",
    "packed_heads",
    "small_pool",
    "small_tensors",
    "aligned_rows",
)
GARBAGE = ("finite_unused_slots", "finite_outside_window")
# That a failure needs one of these says what is wrong, though no `assumes` waives them.
_TELLING = re.compile(r".*_dtype|idle_._scale|large_leftovers")
# These leave out a part of the op, and with it any mistake in that part. Each is offered for the
# causes that a kernel shows if it was never meant to do that part.
_UNSUPPORTED = {
    "no_prefix": (
        *("misordered-causal", "missed-key", "extra-key", "wrong-page", "wrong-slot"),
        *("ignored-state", "ignored-position", "stray-write", "unwritten-output"),
    ),
    "open_prefix": ("extra-key", "ignored-mask"),
    "causal_mask": ("missed-key", "ignored-mask"),
}
# A kernel that copes with more than this share of such cases was written for them, and its failure
# is a fault. An empty sequence often does no harm. Mishandled padding seldom gets by, though it
# can: RoPE leaves a row at position 0 as it is.
_IDLE_ROWS = {"no_padding_slots": 1 / 3, "no_empty_sequences": 2 / 3}


def is_telling(need: Feature) -> bool:
    """Whether it is about how the inputs are handed over, and not about what is computed."""
    return need.waiver in (*PLACES, *GARBAGE) or bool(_TELLING.fullmatch(need.name))


def failure_without(
    shrinker: Shrinker, first: Failure, need: Feature, own: Cause | None
) -> tuple[Shrinker, Cause | None] | None:
    """A failure that lacks the need, shrunk, and its cause. `own` is the cause of this one.

    Without an account, a failure with other features could well be another fault.
    """
    worker, bare = shrinker.worker, need.without
    if not bare or need.waiver in PLACES or not shrinker.can_try:
        return None
    cases = worker.extra(lambda: worker.ask.bolder(bare, first.trial.case, need.name, bool(own)))
    trials = map(shrinker.with_case, cases or ())
    if not (trial := next((x for x in trials if shrinker.fails(x) and shrinker.admits(x)), None)):
        return None
    other = _shrunk(shrinker, Failure(trial, shrinker.outcome(trial)), need.name)
    theirs = own_cause(worker, other.best)
    return (other, theirs) if afresh(worker, other.best.trial, other.best.outcome.symptom) else None


def _shrunk(earlier: Shrinker, failure: Failure, refuted: str) -> Shrinker:
    worker = earlier.worker

    def admits(trial: Trial) -> bool:
        conditions = (each.name for each in worker.ask.conditions(trial.case))
        return refuted not in conditions and earlier.admits(trial)

    shrinker = Shrinker(worker, failure, started=earlier.started if earlier.costly else None)
    shrinker.admits, shrinker.deadline = admits, earlier.deadline
    shrinker.shrink()
    return shrinker


def by_design(shrinker: Shrinker, hazard: Feature, cause: Cause | None) -> bool:
    """Whether the hazard may be one that the kernel was not written for, and not a fault's door."""
    if hazard.waiver in _UNSUPPORTED:
        unexplained = not cause and shrinker.best.outcome.kind == "wrong value"
        if unexplained or (cause and cause.id not in _UNSUPPORTED[hazard.waiver]):
            return False
    elif hazard.waiver not in _IDLE_ROWS:
        return True
    worker, case = shrinker.worker, shrinker.best.trial.case
    others = worker.extra(lambda: worker.ask.typical(case)) or []
    most = _IDLE_ROWS.get(hazard.waiver or "", 2 / 3)
    often_fails = sum(map(shrinker.passes, others)) <= most * len(others)
    return often_fails and (shrinker.can_try or hazard.waiver in _IDLE_ROWS)
