"""Mistakes with scales: those of each head, token or block, and those that must be ignored."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oracle.declare import FOUR_BITS
from oracle.ops.attention.explain.query import Change, Query, Terms

# From a query, and its own and the other side's scales [keys, kv_heads, lanes], those that it uses.
Lookup = Callable[[Query, Tensor, Tensor], Tensor]
_SIDES = {"k": "K", "v": "V", "kv": "K and V"}


def wrong_scales(query: Query) -> Iterator[tuple[str, str, Change]]:
    case = query.case
    for sides in _SIDES if case.formats[1].parts else ["kv"]:
        what = _SIDES[sides]
        cause = "-".join(["ignored", *(f"{side}-scale" for side in sides)])
        ignored = _using(sides, lambda x, own, _: torch.ones_like(own[:, 0]))
        yield cause, f"The scales of {what} are ignored.", ignored
        for cause, words, lookup in _lookups(query):
            yield cause, f"Each code of {what} is {words}.", _using(sides, lookup)
        if case.cache_dtype in FOUR_BITS and not case.signs:
            headline = f"The two codes of each byte of {what} are swapped."
            yield "misordered-nibbles", headline, _changing(sides, _swapped)
        if case.cache_dtype == "int4" and not case.signs:
            headline = f"The zero points of {what} are ignored."
            yield "ignored-zero-point", headline, _changing(sides, _from_zero)


def idle_scales(query: Query) -> Iterator[tuple[str, str, Change]]:
    """Several that are applied together are named after the last, which one key can show."""

    def applying(names: tuple[str, ...]) -> Change:
        return lambda x: x.terms.but(
            **{name[0]: getattr(x.terms, name[0]) * x.case.given_scale(name) for name in names}
        )

    idle = sorted(filter(query.case.is_idle, query.case.idle_scales))
    for count in range(1, len(idle) + 1):
        verb = "is" if count == 1 else "are"
        for names in itertools.combinations(idle, count):
            headline = f"{' and '.join(names)} {verb} applied to what is not quantised."
            yield f"idle-{names[-1][0]}-scale", headline, applying(names)


def _lookups(query: Query) -> Iterator[tuple[str, str, Lookup]]:
    cause = "misordered-scales"
    yield cause, "divided by its scale", lambda x, own, _: 1 / own[:, x.kv_head]
    yield cause, "scaled twice", lambda x, own, _: own[:, x.kv_head] ** 2
    if query.case.v_lanes == query.case.head_size:
        yield cause, "given the scale of the other of K and V", lambda x, _, its: its[:, x.kv_head]
    cause = "wrong-scale-index"
    yield cause, "given the scale of head 0", lambda x, own, _: own[:, 0]
    words = "given the scale of its query head modulo the KV heads"
    yield cause, words, lambda x, own, _: own[:, x.head % own.shape[1]]
    tokens: dict[str, Callable[[Tensor, int], Tensor]] = {
        "its page's first token": lambda key, page: key - key % page,
        "its sequence's first token": lambda key, _: 0 * key,
        "its row in the sequence's first page": lambda key, page: key % page,
        "the token before": lambda key, _: (key - 1).clamp(min=0),
    }
    for words, token in tokens.items():
        yield cause, f"given the scale of {words}", _of_token(token)
    yield cause, "given the scale of its row's first block", _of_first_block


def _of_token(token: Callable[[Tensor, int], Tensor]) -> Lookup:
    return lambda x, own, _: own[token(torch.arange(x.keys), x.case.page_size), x.kv_head]


def _of_first_block(query: Query, own: Tensor, _: Tensor) -> Tensor:
    """A row's unscaled lanes stay as they are."""
    coded = vars(query.case.formats[0]).get("coded", own.shape[2])
    return own[:, query.kv_head].where(
        torch.arange(own.shape[2]) >= coded, own[:, query.kv_head, :1]
    )


def _using(sides: str, lookup: Lookup) -> Change:
    def change(x: Query) -> Terms:
        k_format, v_format = x.case.formats
        k = k_format.steps(x.tokens.k).double()
        v = v_format.steps(x.tokens.v).double() if v_format.parts else k[..., : x.case.v_lanes]
        pairs = {"k": (k, v), "v": (v, k)}
        factors = {side: lookup(x, *pairs[side]) / pairs[side][0][:, x.kv_head] for side in sides}
        return x.terms.but(**{side: getattr(x.terms, side) * factors[side] for side in sides})

    return change


def _changing(sides: str, rows: Callable[[Tensor], Tensor]) -> Change:
    return lambda x: x.terms.but(**{side: rows(getattr(x.terms, side)) for side in sides})


def _swapped(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, 2)).flip(2).flatten(1)


def _from_zero(rows: Tensor) -> Tensor:
    """A row's least value has the code 0."""
    return rows - rows.amin(1, keepdim=True).clamp(max=0)
