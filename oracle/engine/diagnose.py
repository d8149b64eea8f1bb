"""Puts a failure into words. Every sentence rests on a trial that was run."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from oracle.core.results import MATCHES, SECOND_CALL, Finding, When
from oracle.engine.known import is_broad, slug
from oracle.engine.shrink import OTHER_VALUES, Failure, Shrinker, afresh
from oracle.engine.when import AXES, among, facts_of, size_of

_OPTIONS = {"head_size": "head_sizes", "page_size": "page_sizes", "dtype": "dtypes"}


class Hypothesis(NamedTuple):
    """A tested explanation, as an op's `Explanation` has it."""

    cause: str
    headline: str
    details: Sequence[str] = ()
    remedy: str | None = None


def bare_finding(failure: Failure, smallest: str = "") -> Finding:
    """The facts alone."""
    trial, outcome = failure.trial, failure.outcome
    return Finding(
        cause=slug(outcome.symptom),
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


def diagnose(shrinker: Shrinker, first: Failure | None = None) -> Finding:
    """The shrinker's best failure, with its cause as far as trials can show it.

    `first` is the failure that it was shrunk from.
    """
    worker, failure = shrinker.worker, shrinker.best
    finding = bare_finding(failure, worker.ask("describe", case=failure.trial.case))
    needs = shrinker.needs()
    hazards = [each for each in needs if each["waiver"]]
    finding.needs = [each["name"] for each in needs]
    finding.hazards = [each["name"] for each in hazards]
    finding.cause = slug(finding.symptom, *finding.needs)
    if account := _state(shrinker) or account_of(shrinker, None if hazards else first or failure):
        finding.explained, finding.cause, finding.remedy = True, account.cause, account.remedy
        finding.headline, finding.details = account.headline, [*account.details, finding.headline]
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
        finding.cause = slug(finding.hazards[0])
        finding.kind = "hazard" if finding.kind == "wrong value" else finding.kind
        finding.remedy = _waiver([each["waiver"] for each in hazards])
    if finding.kind != "hang":
        nearby = worker.ask("nearby", case=failure.trial.case)
        if passing := [phrase for phrase, case in nearby.items() if shrinker.passes(case)]:
            finding.details.append(f"It passes with {_listed(passing, 'or')}.")
        if not finding.remedy and not finding.explained:
            finding.remedy = _narrower_sizes(shrinker)
    if is_broad(finding.cause):
        finding.when = _conditions(shrinker, finding.needs)
    return finding


def account_of(shrinker: Shrinker, first: Failure | None) -> Hypothesis | None:
    """The op's own account, or else coarser arithmetic, if that covers the `first` failure too.

    The op's experiments may bring the worker down, and then it has none.
    """
    worker, failure = shrinker.worker, shrinker.best
    if failure.outcome.kind in ("crash", "hang"):
        return None
    if shrinker.fresh:
        worker.reset()
    if own := worker.ask_extra("explain", trial=vars(failure.trial)):
        return Hypothesis(**own | {"cause": slug(own["cause"])})
    if not first or failure.outcome.symptom != "wrong-value":
        return None
    trials = [vars(failure.trial), *([vars(first.trial)] if first.trial != failure.trial else [])]
    if not (numerics := worker.ask_extra("coarser", trials=trials)):
        return None
    line = f"numerics={json.dumps(numerics)}"
    detail = f"It passes under {line}. A small mistake in the formula could do so too."
    headline = "The error is that of arithmetic that is narrower than declared."
    return Hypothesis("narrow-arithmetic", headline, [detail], line)


def _state(shrinker: Shrinker) -> Hypothesis | None:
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
            return Hypothesis("intermittent", headline)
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
    return Hypothesis("previous-call", headline, [f"It fails after {earlier}."])


def _conditions(shrinker: Shrinker, needs: Collection[str]) -> When:
    """The conditions of the shrinker's best failure: wherever a trial next to it passes."""
    worker, case = shrinker.worker, shrinker.best.trial.case
    facts = facts_of(case)
    when: When = dict.fromkeys(needs, True)
    for move in worker.ask("moves", case=case):
        if move in (*AXES, OTHER_VALUES, "plainer") or move.startswith("without "):
            continue
        for other in filter(shrinker.passes, worker.ask("simpler", case=case, move=move)):
            for name, value in facts_of(other).items():
                if "seed" not in name and 0 < size_of(value) < size_of(facts[name]):
                    when[name] = f">={size_of(facts[name])}"
    # Where a trial costs a compilation or a process, only those that shrinking tried count.
    cheap = worker.subject.on_cpu and shrinker.best.outcome.kind not in ("crash", "hang")
    for axis in AXES:
        variants = worker.ask("variants", case=case, axis=axis, declared=True)
        values = [value for value, _ in variants]
        if case.get(axis) in values and (shrinker.fresh or shrinker.spent or not cheap):
            variants = variants[: values.index(case[axis])]
        failing = [value for value, other in variants if not shrinker.passes(other)]
        if len(failing) < len(variants):
            when |= among(axis, [case[axis], *failing])
    return when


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
