"""Hypotheses that are read off a census, where no rule foresees which keys are seen."""

from __future__ import annotations

import math

from oracle.core.explain import Fit, agreed
from oracle.core.op import Explanation
from oracle.ops.attention.explain.masks import place_of, sight
from oracle.ops.attention.explain.query import Guess, Query
from oracle.ops.attention.explain.slots import Census, census, kind_of_slot, slot_in_words
from oracle.ops.attention.explain.study import Study


def read_off(study: Study) -> Explanation | None:
    """On a few keys a wrong page can pass for another fault, so other sizes must read the same."""
    query = study.query
    if not (near := census(study.diagnosis, query)):
        return None
    found = _reading(query, near)
    if found and found.cause == "wrong-page":
        return found
    if not found and 0 < near.total < 1.005:
        return None
    others = [(x, census(study.diagnosis, x)) for x in study.witnesses]
    longest, far = others[0]
    if not far or not far.total:
        return None
    if near.total and not found:
        return _stalled(query, near, longest, far)
    readings = [each and _reading(x, each) for x, each in others]
    cause = found.cause if found else "missed-key"
    if not all(each and each.cause == cause for each in readings):
        return None
    if not found:
        return _blind(query, near, longest, far)
    if found.details:
        return found
    hypothesis = Guess(cause, found.headline, lambda x: x.terms.but(seen=near.seen))
    return agreed(study.survivors([hypothesis], study.twins))


def _blind(query: Query, near: Census, longest: Query, far: Census) -> Explanation | None:
    """A query that sees nothing could have many faults. A longer one shows which."""
    found = _reading(longest, far)
    if not found or not query.fit(query.terms.but(seen=near.seen)):
        return None
    if longest.fit(longest.terms.but(seen=far.seen)) != Fit.CLOSELY:
        return None
    return found._replace(details=(sight(query, near.seen),))


def _reading(query: Query, found: Census) -> Explanation | None:
    """Without details, it names only keys of the sequence, and the reference can test it."""
    if abs(found.total - 1) > 0.02 and not (found.total < 1 and query.case.sinks):
        return None
    right, twice = query.terms.seen, (found.seen > 1).any()
    missed, extra = right & (found.seen == 0), found.seen > right
    if missed.any() and (found.foreign or twice):
        key = int(missed.nonzero()[0])
        read = [slot_in_words(query, slot) for slot in found.foreign[:1]]
        read += [place_of(query, int(each)) for each in extra.nonzero()[:1]]
        detail = (
            f"{query.name} gave key {key} ({place_of(query, key)}) no weight: it read {read[0]}."
        )
        return Explanation("wrong-page", "Keys are read from the wrong place.", (detail,))
    if found.foreign:
        kind, place = kind_of_slot(query, found.foreign[0]), slot_in_words(query, found.foreign[0])
        detail = f"{query.name} gives {place} the weight of a key."
        return Explanation("leaked-slot", f"{kind.capitalize()} is attended.", (detail,))
    if missed.any() == extra.any():
        return None
    if missed.any():
        return Explanation("missed-key", "Keys that the query should see are not attended.")
    fate = "are counted more than once" if twice else "that should be masked are attended"
    return Explanation("extra-key", f"Keys {fate}.")


def _stalled(query: Query, near: Census, longest: Query, far: Census) -> Explanation | None:
    """The right keys are seen, and at two lengths each weighs the same 2^-n."""
    pairs = ((query, near), (longest, far))
    if any(found.foreign or (found.seen != x.terms.seen).any() for x, found in pairs):
        return None
    short, long = (float(found.seen.sum()) / found.total for _, found in pairs)
    limit = 2 ** round(math.log2(long))
    if limit < 256 or far.total < 1.1 or max(abs(short - limit), abs(long - limit)) > limit / 100:
        return None
    counts = " and of ".join(f"{int(found.seen.sum()):,}" for _, found in pairs)
    detail = f"Each of {counts} equal keys gets the weight 1/{limit}."
    headline = f"The denominator is summed in too few bits: it stops growing at {limit:,}."
    return Explanation("narrow-arithmetic", headline, (detail,))
