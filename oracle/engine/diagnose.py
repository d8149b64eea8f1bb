"""Puts a failure into words. Every sentence rests on a trial that was run."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from oracle.core.results import Finding, When, slug
from oracle.engine.client import Worker
from oracle.engine.known import is_broad
from oracle.engine.messages import Cause, Stage
from oracle.engine.shrink import REPEATS, Failure, Shrinker
from oracle.engine.unsteady import (
    RACE,
    UNINITIALISED,
    is_steady,
    race,
    uninitialised,
    unsteady_cause,
    variation,
)
from oracle.engine.when import among, facts_of, size_of

_SMALLER = (Stage.ITEMS, Stage.SIZES)


def diagnose(shrinker: Shrinker, first: Failure | None = None) -> Finding:
    """The shrinker's best failure, with its cause as far as trials can show it.

    `first` is the failure that it was shrunk from.
    """
    worker, failure = shrinker.worker, shrinker.best
    seen = variation(worker, failure, closely=not is_steady(failure.trial))
    unsteady = unsteady_cause(worker, failure, seen)
    if unsteady and unsteady.id in (RACE, UNINITIALISED):
        return _by_luck(worker, failure, unsteady)
    finding, needs = failure.described(worker), shrinker.needs()
    finding.needs = [each.name for each in needs]
    finding.hazards = [each.name for each in needs if each.waiver]
    finding.cause = slug(finding.symptom, *finding.needs)
    # Narrow arithmetic shows with or without a feature, and its waiver would only hide this one.
    whole = None if needs else first or failure
    fresh_memory = uninitialised(seen) if seen and seen.follows_memory else None
    if cause := unsteady or cause_of(shrinker, whole) or fresh_memory:
        _name(finding, cause)
    if finding.kind not in ("crash", "hang", "exception"):
        if shrinker.fresh:
            worker.reset()
        finding.picture = worker.extra(lambda: worker.ask.picture(failure.trial))
    if needs:
        sentence = f"It fails only with {_listed([each.phrase for each in needs], 'and')}."
        if finding.explained or finding.kind != "wrong value":
            finding.details.append(sentence)
        else:
            finding.headline, finding.details = sentence, [finding.headline]
    if finding.hazards:
        finding.cause = slug(finding.hazards[0])
        finding.kind = "hazard" if finding.kind == "wrong value" else finding.kind
        finding.remedy = _waiver([each.waiver for each in needs if each.waiver])
    if finding.kind != "hang":
        nearby = worker.ask.nearby(failure.trial.case)
        if passing := [phrase for phrase, case in nearby.items() if shrinker.passes(case)]:
            finding.details.append(f"It passes with {_listed(passing, 'or')}.")
        if not finding.remedy and not finding.explained:
            finding.remedy = _narrower_sizes(shrinker)
    if is_broad(finding.cause) and shrinker.can_try:
        conditions = _conditions(shrinker, finding.needs)
        finding.when = conditions if shrinker.can_try else None  # time may have run out on the way
    return finding


def unrepeatable(worker: Worker, failure: Failure) -> Finding:
    """A failure that no new process has shown again."""
    seen = variation(worker, failure, closely=True)
    if seen and (seen.varies or seen.follows_memory):
        cause = race(seen, failure.trial) if seen.varies else uninitialised(seen)
        return _by_luck(worker, failure, cause)
    finding = failure.described(worker)
    finding.cause = "unrepeatable"
    finding.details = ["It failed once, and not again in new processes: a race, or kept state."]
    return finding


def _name(finding: Finding, cause: Cause) -> None:
    facts = [finding.headline] if cause.headline != finding.headline else []
    finding.explained, finding.cause, finding.remedy = True, cause.id, cause.remedy
    finding.headline, finding.details = cause.headline, [*cause.details, *facts]


def _by_luck(worker: Worker, failure: Failure, cause: Cause) -> Finding:
    """A case that passes next to it proves nothing, so it has no conditions and no waiver."""
    finding = failure.described(worker)
    _name(finding, cause)
    if cause.id == RACE:
        finding.trial = replace(failure.trial, repeats=max(failure.trial.repeats, REPEATS))
    finding.picture = worker.extra(lambda: worker.ask.picture(finding.trial))
    return finding


def cause_of(shrinker: Shrinker, first: Failure | None) -> Cause | None:
    """The op's own explanation, or else coarser arithmetic, if that covers `first` too."""
    worker, failure = shrinker.worker, shrinker.best
    if failure.outcome.kind in ("crash", "hang"):
        return None
    if shrinker.fresh:
        worker.reset()
    if own := worker.explain(failure.trial, failure.outcome):
        return own._replace(id=slug(own.id))
    if not first or failure.outcome.symptom != "wrong-value":
        return None
    trials = [failure.trial, *([first.trial] if first.trial != failure.trial else [])]
    if not (numerics := worker.extra(lambda: worker.ask.coarser(trials))):
        return None
    line = f"numerics={json.dumps(numerics)}"
    detail = f"It passes under {line}. A small mistake in the formula could do so too."
    headline = "The error is that of arithmetic that is narrower than declared."
    return Cause("narrow-arithmetic", headline, [detail], line)


def _conditions(shrinker: Shrinker, needs: Collection[str]) -> When:
    """The conditions of the shrinker's best failure: wherever a trial next to it passes."""
    worker, case = shrinker.worker, shrinker.best.trial.case
    facts = facts_of(case)
    when: When = dict.fromkeys(needs, True)
    for move in worker.ask.moves(case):
        for other in worker.ask.simpler(case, move) if move.stage in _SMALLER else ():
            least = {
                name: f">={size_of(facts[name])}"
                for name, value in facts_of(other).items()
                if "seed" not in name and 0 < size_of(value) < size_of(facts.get(name))
            }
            if least and shrinker.passes(other):
                when |= least
    # Where a trial costs a compilation or a process, only those that shrinking tried count.
    cheap = worker.spec.on_cpu and shrinker.best.outcome.kind not in ("crash", "hang")
    for axis, _, variants in worker.ask.choices(case):
        values = [value for value, _ in variants]
        if case.get(axis) in values and (shrinker.fresh or shrinker.spent or not cheap):
            variants = variants[: values.index(case[axis])]
        failing = [value for value, other in variants if not shrinker.passes(other)]
        if len(failing) < len(variants):
            when = among(axis, [case[axis], *failing]) | when
    return when


def _waiver(waivers: list[str]) -> str:
    if "same_kv_strides" in waivers:  # the narrower of the two is enough
        waivers = ["same_kv_strides"]
    return f'assumes=["{waivers[0]}"]'


def _narrower_sizes(shrinker: Shrinker) -> str | None:
    """A declaration of the sizes on which the case passes, where the kernel made none."""
    case, raises = shrinker.best.trial.case, shrinker.best.outcome.kind == "exception"
    for axis, option, variants in shrinker.worker.ask.choices(case):
        # A marginal error comes and goes with the values. So of a kernel that does not raise, the
        # only rule that is believed is that it takes powers of two.
        uneven = isinstance(case[axis], int) and not _is_power_of_two(case[axis])
        if option and not isinstance(case[axis], list) and (raises or uneven):
            passing = [value for value, other in variants if shrinker.passes(other)]
            powers = [value for value, _ in variants if _is_power_of_two(value)]
            if passing and (raises or passing == powers):
                return f"{option}={json.dumps(passing)}"
    return None


def _is_power_of_two(size: object) -> bool:
    return isinstance(size, int) and size.bit_count() == 1


def _listed(phrases: Sequence[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
