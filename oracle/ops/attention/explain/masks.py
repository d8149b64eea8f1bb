"""Hypotheses about which keys a query sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oracle.core.explain import numbered
from oracle.ops.attention.explain.further import TILES
from oracle.ops.attention.explain.query import Guess, Query, Terms

Rule = Callable[[Query], Tensor]


def masks(query: Query) -> Iterator[Guess]:
    """Where several fit, the first is printed: plain rules come before special ones."""
    for what, rule in _lost(query):
        yield Guess("missed-key", f"{what} not attended.", _seeing(_without(rule)))
    for cause, headline, rule in _other_masks(query):
        yield Guess(cause, headline, _seeing(rule))
    for unit, size in _units((*TILES, 512, 1024)):
        twice = _sized(lambda x, n: x.terms.seen * (1 + ((x.key % n == 0) & (x.key > 0))), size)
        headline = f"The first key of each later {unit} is counted twice."
        yield Guess("extra-key", headline, _seeing(twice))
    yield Guess("extra-key", "The mask is a finite number, not -inf.", _finitely_masked)
    yield Guess("extra-key", "Keys past the end are counted, with logit 0.", _phantoms)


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


def sight(query: Query, seen: Tensor) -> str:
    """What the query saw against what it should, with the place of the first difference."""
    right = query.terms.seen
    key = int((seen != right).nonzero()[0])
    twice = f", {numbered('key', seen > 1)} more than once," if (seen > 1).any() else ""
    should = numbered("key", right).split(" ", 1)[1]
    saw = f"{query.name} saw {numbered('key', seen > 0)}{twice} and should see {should}"
    return f"{saw} (key {key}: {place_of(query, key)})."


def place_of(query: Query, key: int) -> str:
    column, row = divmod(key, query.case.page_size)
    return f"page {int(query.batch.placement.table[query.sequence, column])}, row {row}"


def _seeing(rule: Rule) -> Callable[[Query], Terms]:
    return lambda query: query.terms.but(seen=rule(query))


def _without(lost: Rule) -> Rule:
    return lambda query: query.terms.seen & ~lost(query)


def _lost(query: Query) -> Iterator[tuple[str, Rule]]:
    yield "The last key is", lambda x: x.key == x.keys - 1
    yield "The query's own key is", lambda x: x.key == x.position
    yield "The first key is", lambda x: x.key == 0
    if query.case.window:
        yield "The oldest key of the window is", lambda x: x.key == _edge(x)
    yield "The cached prefix is", lambda x: x.key < x.past
    yield "The new tokens are", lambda x: x.key >= x.past
    for unit, size in _units((*TILES, 512, 1024)):
        for what, rule in _LOST_BY_UNIT.items():
            yield what.format(unit), _sized(rule, size)
    for count in range(2, 17) if query.case.ordinary else ():  # where no census can be taken
        yield f"The last {count} keys are", _sized(lambda x, n: x.key >= x.keys - n, count)
    for size in (2**power for power in range(4, query.keys.bit_length())):
        yield f"Keys from position {size:,} on are", _sized(lambda x, n: x.key >= n, size)
        yield f"Keys {size:,} or more back are", _sized(lambda x, n: x.position - x.key >= n, size)


_LOST_BY_UNIT: dict[str, Callable[[Query, int], Tensor]] = {
    "The last key of a full {} is": lambda x, n: (x.key == x.keys - 1) & (x.keys % n == 0),
    "The last key of every {} is": lambda x, n: x.key % n == n - 1,
    "A key alone in the last {} is": lambda x, n: (x.key == x.keys - 1) & (x.keys % n == 1),
    "The first key of each later {} is": lambda x, n: (x.key % n == 0) & (x.key > 0),
    "A last {} that is not full is": lambda x, n: x.key >= x.keys // n * n,
    "The last {} is": lambda x, n: x.key >= (x.keys - 1) // n * n,
    "The first {} is": lambda x, n: x.key < n,
    "The {} in which the window begins is": lambda x, n: x.key < -(-_edge(x) // n) * n,
}


def _units(tiles: tuple[int, ...]) -> list[tuple[str, int | None]]:
    return [("page", None), *((f"tile of {size}", size) for size in tiles)]


def _sized(rule: Callable[[Query, int], Tensor], size: int | None) -> Rule:
    """The rule for a tile of this size, or for the page."""
    return lambda query: rule(query, size or query.case.page_size)


def _edge(query: Query) -> int:
    """The position of the oldest key in the window. It may be negative."""
    return query.position + 1 - (query.case.window or query.keys)


def _mask(x: Query, start: int | None = None, position: int | None = None) -> Tensor:
    """The mask with the window beginning, or the query standing, elsewhere."""
    position = x.position if position is None else position
    if start is None:
        return x.visible(position, causal=x.case.causal, window=x.case.window)
    return x.visible(position, causal=x.case.causal, window=None) & (x.key >= start)


def _other_masks(query: Query) -> Iterator[tuple[str, str, Rule]]:
    case = query.case
    if case.causal:
        yield "extra-key", "The next key, in the future, is attended.", _with_next
        yield "ignored-causal", "The causal mask is not applied.", lambda x: _causal(x, False)
        headline = (
            "The causal mask is aligned top-left: it leaves the cached prefix out of account."
        )
        yield "misordered-causal", headline, lambda x: _mask(x, position=x.index)
    else:
        yield (
            "ignored-causal",
            "The mask is causal although causal=False.",
            lambda x: _causal(x, True),
        )
    if query.tokens.selected is not None:
        yield "ignored-topk-indices", "topk_indices is ignored.", lambda x: x.key <= x.position
    if not case.window:
        return
    yield "ignored-window", "The window is ignored.", lambda x: _mask(x, 0)
    yield "extra-key", "The window is one key too wide.", lambda x: _mask(x, _edge(x) - 1)
    headline = "Every query has the window of the sequence's {} query."
    if "no_prefix" not in query.op.waived:  # or else the first query's window hides nothing
        yield "extra-key", headline.format("first"), lambda x: _mask(x, _edge(x) - x.index)
    yield (
        "missed-key",
        headline.format("last"),
        lambda x: _mask(x, _edge(x) + x.keys - 1 - x.position),
    )
    for unit, size in _units(TILES):
        headline = f"The whole {unit} in which the window begins is attended."
        yield "extra-key", headline, _sized(lambda x, n: _mask(x, _edge(x) // n * n), size)


def _with_next(x: Query) -> Tensor:
    return x.terms.seen | (x.key == x.position + 1)


def _causal(x: Query, causal: bool) -> Tensor:
    return x.visible(x.position, causal=causal, window=x.case.window)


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
