"""Finds the cause of a steady failure: the op's own account, a general one, or rounding."""

from __future__ import annotations

import json
from dataclasses import replace

from oracle.core.results import slug
from oracle.engine.client import Worker
from oracle.engine.clues import Clues
from oracle.engine.messages import Cause
from oracle.engine.shrink import Failure

NARROW, GAIN = "narrow-arithmetic", "output-gain"


def own_cause(worker: Worker, failure: Failure, experiments: bool = True) -> Cause | None:
    if failure.outcome.kind in ("crash", "hang"):
        return None
    own = worker.explain(failure.trial, failure.outcome, experiments)
    return own and own._replace(id=slug(own.id))


def clues_to(worker: Worker, failure: Failure, first: Failure, *, accounts: bool = True) -> Clues:
    """For a failure that its op cannot explain. `first` is the one that it was shrunk from."""
    if failure.outcome.symptom != "wrong-value":
        return Clues()
    trial = failure.trial
    found = worker.extra(lambda: worker.ask.clues(trial, first.trial.case, accounts)) or Clues()
    if found.cause or not accounts or not (numerics := coarser(worker, failure, first)):
        return found
    line = f"numerics={json.dumps(numerics)}"
    if not worker.extra(lambda: worker.ask.scatters(trial)):
        doubt = (
            f"It would pass under {line}, but its error does not change at random with the"
            " inputs, as a rounding's does: look for a small mistake, or a sum that stalls."
        )
        return found._replace(doubt=doubt)
    detail = f"Its errors change at random with the inputs' low bits, and it passes under {line}."
    headline = "The arithmetic is narrower than declared."
    return found._replace(cause=Cause(NARROW, headline, [detail], line))


def coarser(worker: Worker, failure: Failure, first: Failure) -> dict[str, str] | None:
    """The least change to `numerics` under which both pass."""
    trials = [failure.trial]
    if first.trial != failure.trial:
        bare = worker.extra(lambda: worker.ask.like(failure.trial.case, first.trial.case))
        trials.append(replace(first.trial, case=bare or first.trial.case))
    return worker.extra(lambda: worker.ask.coarser(trials))
