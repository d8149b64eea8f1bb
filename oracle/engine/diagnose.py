"""Puts a failure into words. Every sentence rests on a trial that was run."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from oracle.core.results import (
    PREVIOUS_CALL,
    RACE,
    UNINITIALISED,
    UNREPEATABLE,
    Finding,
    Recipe,
    When,
    slug,
)
from oracle.engine.causes import GAIN, NARROW, clues_to, own_cause
from oracle.engine.client import Worker
from oracle.engine.clues import Clues
from oracle.engine.known import is_broad
from oracle.engine.messages import Cause, Feature, Stage
from oracle.engine.needs import by_design, failure_without, is_telling
from oracle.engine.shrink import REPEATS, Failure, Shrinker
from oracle.engine.tuning import blame
from oracle.engine.unsteady import is_steady, race, uninitialised, unsteady_cause, variation
from oracle.engine.when import among, facts_of, size_of

_SMALLER = (Stage.ITEMS, Stage.SIZES)


def diagnose(shrinker: Shrinker, first: Failure | None = None) -> Finding:
    """The shrinker's best failure, with its cause as far as trials can show it.

    `first` is the failure that it was shrunk from. If there is one, a case that shows the same
    fault with fewer conditions may take its place.
    """
    worker, failure = shrinker.worker, shrinker.best
    seen = variation(worker, failure, closely=not is_steady(failure.trial))
    unsteady = unsteady_cause(worker, failure, seen)
    if unsteady and unsteady.id in (RACE, UNINITIALISED):
        return _by_luck(worker, failure, unsteady)
    needs = shrinker.needs()
    _start_anew(shrinker)
    cause, clues = unsteady or own_cause(worker, failure), Clues()
    if not cause and seen and seen.follows_memory:
        cause = uninitialised(seen)
    if cause and cause.id == GAIN and any(map(is_telling, needs)):  # the need says more
        cause = None
    elsewhere = []
    for need in [] if unsteady else needs:
        if not (found := first and failure_without(shrinker, first, need, cause)):
            continue
        other, theirs = found
        if (theirs and theirs.id) == (cause and cause.id):
            if _is_simpler(other, failure, needs):
                return diagnose(other, first)
            needs = [each for each in needs if each != need]
        elif theirs and not cause:
            elsewhere.append(f"Other cases fail without {need.phrase} too. {theirs.headline}")
    if not cause and time.monotonic() < shrinker.deadline:
        clues = clues_to(
            worker, failure, first or failure, accounts=not any(map(is_telling, needs))
        )
    finding = failure.described(worker)
    finding.needs = [each.name for each in needs]
    finding.cause = slug(finding.symptom, *finding.needs)
    if cause := cause or clues.cause:
        _name(finding, cause)
    if needs:
        _add_needs(finding, shrinker, needs, cause, elsewhere)
    if not cause or (cause.details and cause.id != NARROW):  # a general account of a part
        finding.details += filter(None, (clues.where, clues.doubt))
    _add_surroundings(finding, shrinker)
    blame(shrinker, finding)
    return finding


def _is_simpler(other: Shrinker, failure: Failure, needs: Sequence[Feature]) -> bool:
    """A case of recorded values is not given up for a drawn one."""
    was, now = (each.trial.case.get("probe") == "recorded" for each in (failure, other.best))
    if was and not now:
        return False
    return {each.name for each in other.needs()} < {each.name for each in needs}


def _start_anew(shrinker: Shrinker) -> None:
    if shrinker.fresh:
        shrinker.worker.reset()


def _add_needs(
    finding: Finding,
    shrinker: Shrinker,
    needs: Sequence[Feature],
    cause: Cause | None,
    elsewhere: Sequence[str],
) -> None:
    """Say what the failure needs. A hazard gives it its id, unless the cause says more.

    `elsewhere` tells of failures without a need, which may or may not be the same fault.
    """
    said = [each.phrase for each in needs]  # "sinks in bfloat16" says "sinks" too
    phrases = _listed([x for x in said if not any(x != y and x in y for y in said)], "and")
    if cause and cause.id in (NARROW, UNINITIALISED):  # they show here or there by chance
        finding.details.append(f"This case passes without {phrases}.")
        return
    if elsewhere:
        finding.details += [f"This case passes without {phrases}.", *elsewhere]
    elif cause or finding.kind != "wrong value":
        finding.details.append(f"It fails only with {phrases}.")
    else:
        finding.headline, finding.details = f"It fails only with {phrases}.", [finding.headline]
    if cause and cause.id == PREVIOUS_CALL:  # the case passes alone, with any hazard that it has
        return
    hazards = [each for each in needs if each.waiver]
    waivable = [each for each in hazards if by_design(shrinker, each, cause)]
    finding.hazards = [each.name for each in (waivable if cause or waivable else hazards)]
    if finding.hazards:
        finding.cause = slug(finding.hazards[0])
    elif not cause and (telling := next(filter(is_telling, needs), None)):
        finding.cause = slug(telling.name)
    if waivable:
        finding.kind = "hazard" if finding.kind == "wrong value" else finding.kind
        finding.remedy = _waiver([each.waiver for each in waivable if each.waiver])


def _add_surroundings(finding: Finding, shrinker: Shrinker) -> None:
    """The picture, the nearest cases that pass, and the conditions for a known failure."""
    worker, trial = shrinker.worker, shrinker.best.trial
    if finding.kind not in ("crash", "hang", "exception"):
        _start_anew(shrinker)
        finding.picture = worker.extra(lambda: worker.ask.picture(trial))
    if finding.kind != "hang":
        nearby = worker.ask.nearby(trial.case)
        if passing := [phrase for phrase, case in nearby.items() if shrinker.passes(case)]:
            finding.details.append(f"It passes with {_listed(passing, 'or')}.")
        if not finding.remedy and not finding.explained:
            finding.remedy = _narrower_sizes(shrinker)
    if is_broad(finding.cause) and shrinker.can_try:
        conditions = _conditions(shrinker, finding.needs)
        finding.when = conditions if shrinker.can_try else None  # time may have run out on the way


def unrepeatable(worker: Worker, failure: Failure) -> Finding:
    """A failure that no new process has shown again."""
    seen = variation(worker, failure, closely=True)
    if seen and (seen.varies or seen.follows_memory):
        cause = race(seen, failure.trial) if seen.varies else uninitialised(seen)
        return _by_luck(worker, failure, cause)
    finding = failure.described(worker)
    finding.cause = UNREPEATABLE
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
            if passing and (raises or passing == powers) and _settled(shrinker, variants, passing):
                return f"{option}={json.dumps(passing)}"
    return None


def _settled(
    shrinker: Shrinker, variants: list[tuple[object, Recipe]], passing: list[object]
) -> bool:
    """Whether larger cases are spared too, at the first of the sizes that would be declared."""
    worker, case = shrinker.worker, next(case for value, case in variants if value in passing)
    others = worker.extra(lambda: worker.ask.typical(case)) or []
    return not any(shrinker.fails(shrinker.with_case(each)) for each in others) and shrinker.can_try


def _is_power_of_two(size: object) -> bool:
    return isinstance(size, int) and size.bit_count() == 1


def _listed(phrases: Sequence[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
