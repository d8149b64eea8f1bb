"""Runs a recurrence over a batch of sequences whose states lie in the slots of a pool."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from types import EllipsisType
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import below, distinct, has_shape, not_negative

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Float64, Int
    from torch import Tensor

Place = tuple[int, EllipsisType, slice]  # an index into the pool: a slot, and its columns


class Scanned(NamedTuple):
    out: Float64[Tensor, "tokens ..."]
    state: Float64[Tensor, "..."]


class Run(NamedTuple):
    """A sequence that has tokens and is not padding."""

    sequence: int
    rows: slice
    start: Place | None  # None if it starts from zeros
    stores: dict[int, Place]  # where the state goes after so many tokens


def over_pool(
    scan: Callable[..., Scanned],
    rows: Mapping[str, Float[Tensor, "tokens ..."]],
    state: Float[Tensor, "slots ..."],
    state_slots: Int[Tensor, " seqs"] | Int[Tensor, "seqs drafts"],
    *,
    query_start: Int[Tensor, " seqs+1"] | None = None,
    has_state: Bool[Tensor, " seqs"] | None = None,
    padding_slot: int | None = None,
    num_accepted: Int[Tensor, " seqs"] | None = None,
    window: int | None = None,
) -> Scanned:
    """The output and the new pool. `scan(**rows, state=...)` is the op for one sequence.

    A sequence's slot ends as the state after its last token, and all else in the pool stays. The
    output is 0 in the rows of padding and in those past `query_start[-1]`.
    """
    tokens = len(next(iter(rows.values())))
    zeros = state.new_zeros(state.shape[1:], dtype=torch.float64)[..., :window]
    none = scan(**{name: x[:0] for name, x in rows.items()}, state=zeros).out
    out, pool = none.new_zeros(tokens, *none.shape[1:]), state.to(torch.float64, copy=True)
    batch = state_slots, query_start, has_state, padding_slot, num_accepted, window
    for run in runs(tokens, state.shape, *batch):
        start = state[run.start].double() if run.start else zeros
        for count, place in run.stores.items():
            part = slice(run.rows.start, run.rows.start + count)
            out[part], pool[place] = scan(**{x: y[part] for x, y in rows.items()}, state=start)
    return Scanned(out, pool)


def runs(
    tokens: int,
    pool_shape: tuple[int, ...],
    state_slots: Int[Tensor, " seqs"] | Int[Tensor, "seqs drafts"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    has_state: Bool[Tensor, " seqs"] | None = None,
    padding_slot: int | None = None,
    num_accepted: Int[Tensor, " seqs"] | None = None,
    window: int | None = None,
) -> Iterator[Run]:
    """Where each sequence's rows lie, where its state comes from, and where its states go.

    With `num_accepted` a sequence has one place for each draft. It starts from place
    `num_accepted - 1`, and the state after token t goes to place t. The places are the slots in
    its row of `state_slots` or, if the state is a `window` of columns, the windows of one slot.
    """
    seqs = len(state_slots)
    starts = _starts(tokens, seqs, query_start)
    has_shape((seqs,), has_state=has_state, num_accepted=num_accepted)
    carried = [True] * seqs if has_state is None else has_state.tolist()
    accepted = [1] * seqs if num_accepted is None else num_accepted.tolist()
    every = _places(state_slots, pool_shape, padding_slot, num_accepted is not None, window)
    for index, ((first, end), places) in enumerate(zip(pairwise(starts), every, strict=True)):
        if not places or first == end:
            continue
        if not 1 <= accepted[index] <= len(places):
            raise ValueError(f"num_accepted must lie in [1, {len(places)}]; got {accepted[index]}")
        if num_accepted is not None and end - first > len(places):
            raise ValueError(f"query_start gives {end - first} tokens to {len(places)} drafts")
        counts = [end - first] if num_accepted is None else range(1, end - first + 1)
        start = places[accepted[index] - 1] if carried[index] else None
        yield Run(index, slice(first, end), start, dict(zip(counts, places, strict=False)))


def _starts(tokens: int, seqs: int, query_start: Tensor | None) -> list[int]:
    if query_start is None:
        if tokens != seqs:
            raise ValueError(f"query_start is needed for {tokens} rows of {seqs} sequences")
        return list(range(seqs + 1))
    has_shape((seqs + 1,), query_start=query_start)
    not_negative(**{"query_start's steps": query_start.diff()})
    below(tokens + 1, query_start=query_start)
    if query_start[0]:
        raise ValueError(f"query_start must begin with 0; got {int(query_start[0])}")
    return query_start.tolist()


def _places(
    slots: Tensor, pool: tuple[int, ...], padding: int | None, drafts: bool, window: int | None
) -> list[list[Place]]:
    """The places of each sequence. Padding has none."""
    name = "draft_slots" if drafts and not window else "state_slots"
    has_shape((None, None) if name == "draft_slots" else (None,), **{name: slots})
    slots = slots if slots.dim() == 2 else slots[:, None]
    real = slots[:, 0] != padding if padding is not None else slots.new_ones(len(slots)).bool()
    below(pool[0], **{name: slots[real]})
    distinct(**{name: slots[real]})
    columns = [slice(None)]
    if drafts and window:
        columns = [slice(first, first + window) for first in range(pool[-1] - window + 1)]
    return [
        [(slot, ..., each) for slot in row for each in columns] if is_real else []
        for row, is_real in zip(slots.tolist(), real.tolist(), strict=True)
    ]
