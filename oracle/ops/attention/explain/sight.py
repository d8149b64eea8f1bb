"""Which keys a query sees: the usual mistakes, and what a census shows where none of them fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oracle.core.explain import Fit, agreed
from oracle.core.op import Explanation
from oracle.ops.attention.explain.query import Change, Query, Terms
from oracle.ops.attention.explain.slots import Census, census, kind_of_slot, slot_in_words
from oracle.ops.attention.explain.study import Study
from oracle.ops.attention.masks.mask import TILES, Rule, Viewpoint, units
from oracle.spec.definition import Mistake

_DISPLACED = "Keys that should be masked are attended in place of others."
_LOST: dict[str, Rule] = {
    "The last key is": lambda x: x.key == x.keys - 1,
    "The query's own key is": lambda x: x.key == x.position,
    "The first key is": lambda x: x.key == 0,
    "The cached prefix is": lambda x: x.key < x.past,
    "The new tokens are": lambda x: x.key >= x.past,
}
_LOST_BY_UNIT: dict[str, Callable[[Viewpoint, int], Tensor]] = {
    "The last key of a full {} is": lambda x, n: (x.key == x.keys - 1) & (x.keys % n == 0),
    "The last key of every {} is": lambda x, n: x.key % n == n - 1,
    "A key alone in the last {} is": lambda x, n: (x.key == x.keys - 1) & (x.keys % n == 1),
    "The first key of each later {} is": lambda x, n: (x.key % n == 0) & (x.key > 0),
    "A last {} that is not full is": lambda x, n: x.key >= x.keys // n * n,
    "The last {} is": lambda x, n: x.key >= (x.keys - 1) // n * n,
    "The first {} is": lambda x, n: x.key < n,
}


def wrong_keys(query: Query) -> Iterator[Mistake]:
    """Where several fit, the first is printed: plain rules come before special ones."""
    yield from (_lost(what, rule) for what, rule in _LOST.items())
    for mask in query.case.masks:
        for cause, sentence, rule in mask.explain(query.viewpoint):
            yield Mistake(cause, sentence, _seeing(rule))
    for name, unit in units(512, 1024).items():
        yield from (_lost(what.format(name), _by(unit, x)) for what, x in _LOST_BY_UNIT.items())
        twice = _by(unit, lambda x, n: x.seen * (1 + ((x.key % n == 0) & (x.key > 0))))
        sentence = f"The first key of each later {name} is counted twice."
        yield Mistake("extra-key", sentence, _seeing(twice))
    for count in range(2, 17) if query.case.ordinary else ():  # where no census can be taken
        yield _lost(f"The last {count} keys are", _by(count, lambda x, n: x.key >= x.keys - n))
    for far in (2**power for power in range(4, query.keys.bit_length())):
        yield _lost(f"Keys from position {far:,} on are", _by(far, lambda x, n: x.key >= n))
        back = _by(far, lambda x, n: x.position - x.key >= n)
        yield _lost(f"Keys {far:,} or more back are", back)
    yield Mistake("extra-key", "The mask is a finite number, not -inf.", _finitely_masked)
    yield Mistake("extra-key", "Keys past the end are counted, with logit 0.", _phantoms)


def _seeing(rule: Rule) -> Change:
    return lambda query: query.terms.but(seen=rule(query.viewpoint))


def _lost(what: str, rule: Rule) -> Mistake:
    return Mistake("missed-key", f"{what} not attended.", _seeing(lambda x: x.seen & ~rule(x)))


def _by(count: int | None, rule: Callable[[Viewpoint, int], Tensor]) -> Rule:
    """The rule for this many keys, or for a page of them."""
    return lambda x: rule(x, count or x.page_size)


def _finitely_masked(query: Query) -> list[Terms]:
    """The masked keys have one finite logit. Their values may or may not have been zeroed."""
    terms, seen = query.terms, query.terms.seen
    return [
        terms.but(
            k=terms.k * seen[:, None],
            v=v,
            bias=terms.bias.where(seen, logit),
            seen=torch.ones_like(seen),
            note=f"{query.name} gives weight to the keys that are masked.",
        )
        for logit in (0.0, -1e3, -1e4)
        for v in (terms.v, terms.v * seen[:, None])
    ]


def _phantoms(query: Query) -> list[Terms]:
    """A masked load gives K = V = 0, and the logit is not masked as well."""
    terms, sizes = query.terms, (query.case.page_size, *TILES)
    counts = dict.fromkeys([*(-query.keys % size for size in sizes), 1])

    def padded(count: int) -> Terms:
        k, v, bias = (torch.cat([x, x[:1] * 0]) for x in (terms.k, terms.v, terms.bias))
        seen = torch.cat([terms.seen, torch.tensor([count])])
        note = f"{query.name} has {count} more in its denominator than the {query.keys} that exist."
        return terms.but(k=k, v=v, bias=bias, seen=seen, note=note)

    return [padded(count) for count in counts]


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
    # A lone key has all the weight, however often it is read.
    lone = near.seen.sum() == 1 and all(each and each.cause == "wrong-page" for each in readings)
    if lone or all(each and each.headline == _DISPLACED for each in readings):
        assert readings[0]
        detail = f"With {longest.keys:,} keys: {readings[0].details[0]}"
        return readings[0]._replace(details=(detail,))
    cause = found.cause if found else "missed-key"
    if not all(each and each.cause == cause for each in readings):
        return None
    if not found:
        return _blind(query, near, longest, far)
    if found.details:
        return found
    mistake = Mistake(cause, found.headline, lambda x: x.terms.but(seen=near.seen))
    return agreed(study.survivors([mistake], study.twins))


def _blind(query: Query, near: Census, longest: Query, far: Census) -> Explanation | None:
    """A query that sees nothing could have many faults. A longer one shows which."""
    found = _reading(longest, far)
    if not found or not query.fit(query.terms.but(seen=near.seen)):
        return None
    if longest.fit(longest.terms.but(seen=far.seen)) != Fit.CLOSELY:
        return None
    return found._replace(details=(query.saw(near.seen),))


def _reading(query: Query, found: Census) -> Explanation | None:
    """Without details, it names only keys of the sequence, and the reference can test it."""
    if abs(found.total - 1) > 0.02 and not (found.total < 1 and query.case.sinks):
        return None
    right, twice = query.terms.seen, (found.seen > 1).any()
    missed, extra = right & (found.seen == 0), found.seen > right
    if missed.any() and (found.foreign or twice):
        key = int(missed.nonzero()[0])
        read = [slot_in_words(query, slot) for slot in found.foreign[:1]]
        read += [query.place_of(int(each)) for each in extra.nonzero()[:1]]
        lost = f"key {key} ({query.place_of(key)})"
        detail = f"{query.name} gave {lost} no weight, and {read[0]} too much."
        return Explanation("wrong-page", "Keys are read from the wrong place.", (detail,))
    if found.foreign:
        kind, place = kind_of_slot(query, found.foreign[0]), slot_in_words(query, found.foreign[0])
        detail = f"{query.name} gives {place} the weight of a key."
        return Explanation("leaked-slot", f"{kind.capitalize()} is attended.", (detail,))
    if missed.any() and extra.any():
        return Explanation("missed-key", _DISPLACED, (query.saw(found.seen),))
    if not missed.any() and not extra.any():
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
