"""Puts a failure into words. Every sentence rests on a trial that was run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oracle.core.results import MATCHES, SECOND_CALL, Finding
from oracle.engine.shrink import Failure, Shrinker, afresh

_OPTIONS = {"head_size": "head_sizes", "page_size": "page_sizes", "dtype": "dtypes"}


def bare_finding(failure: Failure, smallest: str = "") -> Finding:
    """The facts alone."""
    trial, outcome = failure.trial, failure.outcome
    return Finding(
        cause=_slug(outcome.symptom),
        kind=outcome.kind,
        law=trial.law,
        headline=outcome.message,
        smallest=smallest,
        details=[],
        remedy=None,
        traceback=outcome.trace,
        symptom=outcome.symptom,
        needs=[],
        explained=False,
        trial=trial,
    )


def diagnose(shrinker: Shrinker) -> Finding:
    """The shrinker's best failure, with its cause as far as trials can show it."""
    worker, failure = shrinker.worker, shrinker.best
    finding = bare_finding(failure, worker.ask("describe", case=failure.trial.case))
    needs = shrinker.needs()
    hazards = [each for each in needs if each["waiver"]]
    finding.needs = [each["name"] for each in needs]
    finding.hazards = [each["name"] for each in hazards]
    finding.cause = _slug(finding.symptom, *finding.needs)
    if account := _state(shrinker) or _explanation(shrinker):
        finding.explained = True
        finding.cause, finding.remedy = _slug(account["cause"]), account.get("remedy")
        finding.details = [*account.get("details", ()), finding.headline]
        finding.headline = account["headline"]
    if finding.kind not in ("crash", "hang", "exception"):
        if shrinker.fresh:
            worker.reset()
        finding.picture = worker.ask_extra("picture", trial=vars(failure.trial))
    if needs:
        sentence = f"It fails only with {_listed([each['phrase'] for each in needs], 'and')}."
        if finding.explained or finding.kind != "wrong value":
            finding.details.append(sentence)
        else:
            finding.headline, finding.details = sentence, [finding.headline]
    if hazards:
        finding.cause = _slug(finding.hazards[0])
        finding.kind = "hazard" if finding.kind == "wrong value" else finding.kind
        finding.remedy = _waiver([each["waiver"] for each in hazards])
    if finding.kind != "hang":
        nearby = worker.ask("nearby", case=failure.trial.case)
        if passing := [phrase for phrase, case in nearby.items() if shrinker.passes(case)]:
            finding.details.append(f"It passes with {_listed(passing, 'or')}.")
        if not finding.remedy and not finding.explained:
            finding.remedy = _narrower_sizes(shrinker)
    return finding


def _explanation(shrinker: Shrinker) -> dict[str, Any] | None:
    """The op's own account. Its experiments may bring the worker down, and then there is none."""
    if shrinker.best.outcome.kind in ("crash", "hang"):
        return None
    if shrinker.fresh:
        shrinker.worker.reset()
    return shrinker.worker.ask_extra("explain", trial=vars(shrinker.best.trial))


def _state(shrinker: Shrinker) -> dict[str, Any] | None:
    """An account of a failure that the case alone does not bring about."""
    worker, trial, symptom = shrinker.worker, shrinker.best.trial, shrinker.best.outcome.symptom
    if trial.law != SECOND_CALL and not trial.before and trial.repeats == 1:
        return None
    single = replace(trial, law=MATCHES, before=[], repeats=1)
    if trial.repeats > 1:
        worker.reset()
        wrong = [worker.run(single).status == "failed" for _ in range(60)]
        if all(wrong):
            return None
        if wrong[0] or not all(wrong[1:]):
            count = (
                f"{sum(wrong)} of {len(wrong)}" if any(wrong) else f"1 of at most {trial.repeats}"
            )
            headline = f"The same inputs pass in some calls and fail in others: {count} failed."
            return {"cause": "intermittent", "headline": headline}
    elif afresh(worker, single, symptom):
        return None
    if trial.before:
        earlier = f"a call on {worker.ask('describe', case=trial.before[-1])}"
        earlier += f", the last of {len(trial.before)}" if len(trial.before) > 1 else ""
    else:
        earlier = "a call of the same shapes" + (
            " with other contents" if trial.repeats == 1 else ""
        )
    headline = "The result depends on the previous call: the kernel keeps state."
    return {
        "cause": "previous-call",
        "headline": headline,
        "details": [f"It fails after {earlier}."],
    }


def _waiver(waivers: list[str]) -> str:
    if "same_kv_strides" in waivers:  # the narrower of the two is enough
        waivers = ["same_kv_strides"]
    return f'assumes=["{waivers[0]}"]'


def _narrower_sizes(shrinker: Shrinker) -> str | None:
    """A declaration of the sizes on which the case passes, where the kernel made none."""
    refuses = shrinker.best.outcome.kind == "exception"
    for axis in _OPTIONS if refuses else ["head_size"]:
        variants = shrinker.worker.ask("variants", case=shrinker.best.trial.case, axis=axis)
        passing = [value for value, case in variants if shrinker.passes(case)]
        # A marginal error comes and goes with the values, and that is no rule about sizes.
        rule = refuses or passing == [size for size, _ in variants if size.bit_count() == 1]
        if passing and rule:
            return f"{_OPTIONS[axis]}={passing}".replace("'", '"')
    return None


def _listed(phrases: Sequence[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _slug(*words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")
