"""Experiments on the pool: which slots get weight, and which unused one reaches the output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.caller import Launch
from oracle.core.explain import Diagnosis
from oracle.core.formats import bits
from oracle.core.op import Explanation
from oracle.core.paged.op import CACHES
from oracle.core.paged.pool import Side, sides
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.explain.query import Query

_VOTE = 16.0  # exact in every cache dtype
_DEPTH = 32  # slots to a lane, where there are too many to give each its own
_MOST_CALLS = 24


class Census(NamedTuple):
    """How often a query counted each key of its sequence, and which other slots it counted."""

    seen: Tensor
    foreign: list[int]
    total: float  # of their weights


def census(diagnosis: Diagnosis, query: Query) -> Census | None:
    """With q = 0 all keys weigh the same, and a slot that votes in a lane shows its weight."""
    own = query.batch.placement.slots(*_span(query, 0, query.keys))
    others = _slots_near(query.batch)
    slots = torch.cat([own, others[~torch.isin(others, own)]])
    weights = _weights(diagnosis, query, slots)
    if weights is not None and not weights.nan_to_num(0).any():  # 0, or 0 / 0
        return Census(torch.zeros(len(own), dtype=torch.int64), [], 0.0)
    if weights is None or not weights.isfinite().all() or not (weights > 0).any():
        return None
    total = float(weights.sum())
    units = (weights[weights > 0].median(), total / query.terms.seen.sum())
    if (counts := next((weights / u for u in units if _are_counts(weights / u)), None)) is None:
        return None
    counts = counts.round().long()
    return Census(counts[: len(own)], slots[len(own) :][counts[len(own) :] > 0].tolist(), total)


def _are_counts(x: Tensor) -> bool:
    return bool(((x - x.round()).abs() <= 0.02 * x).all())


def leak(diagnosis: Diagnosis, query: Query, others: Sequence[Query]) -> Explanation | None:
    """All are right when the garbage is zeroed, and the query is wrong with one slot of it."""
    if not query.op.kernel.names(*CACHES):
        return None
    left = _garbage(query)
    if not all(_spoils(diagnosis, each, "", left) is False for each in others):
        return None
    names = next((each for each in ("V", "K", "KV") if _spoils(diagnosis, query, each, left)), "")
    while names and len(left) > 1:
        left = next((x for x in left.chunk(2) if _spoils(diagnosis, query, names, x)), left[:0])
    if not names or not len(left):
        return None
    what = " and ".join(names)
    detail = (
        f"{query.name} is right when all such slots hold 0, and wrong when only {what} of"
        f" {slot_in_words(query, int(left))} keeps its contents."
    )
    headline = f"{what} of {kind_of_slot(query, int(left))} reaches the output."
    return Explanation("leaked-slot", headline, (detail,))


def _garbage(query: Query) -> Tensor:
    case, slots = query.case, _slots_near(query.batch)
    tokens = query.batch.placement.slots([0] * case.num_seqs, case.seq_lens)
    return slots[~torch.isin(slots, tokens[query.batch.kept()])]


def _spoils(diagnosis: Diagnosis, query: Query, names: str, kept: Tensor) -> bool | None:
    """Whether the query is wrong with all garbage zeroed, but for K or V of the `kept` slots."""
    if not (launch := diagnosis.launch(query.batch)):
        return None
    garbage = _garbage(query)
    for name, side in zip("KV", _sides(query, launch), strict=True):
        zeroed = garbage[~torch.isin(garbage, kept)] if name in names else garbage
        side.store(zeroed, torch.zeros((), dtype=side.format.value_dtype))
    after = diagnosis.peek(launch)
    return not query.accepts(query.pick(after)) if after else None


def _sides(query: Query, launch: Launch) -> Sequence[Side]:
    pages = query.batch.placement.num_pages
    return sides(query.op.layout, query.case, pages, launch.memory.tensors)


def kind_of_slot(query: Query, slot: int) -> str:
    case, placement = query.case, query.batch.placement
    page, row = divmod(slot, case.page_size)
    table, used = placement.table[query.sequence].tolist(), case.pages(query.keys)
    if page in table[:used]:
        inside = table.index(page) * case.page_size + row < query.keys
        hidden = "a slot left of the window" if case.window else "a slot that no query sees"
        return hidden if inside else "a slot past the end of the sequence"
    if slot in placement.slots([0] * case.num_seqs, case.seq_lens):
        return "a slot of another sequence"
    return "a page that only the table's padding names" if page in table else "an unused page"


def slot_in_words(query: Query, slot: int) -> str:
    return "page {}, row {}".format(*divmod(slot, query.case.page_size))


def _span(query: Query, start: int, stop: int) -> tuple[list[int], list[int]]:
    here = [s == query.sequence for s in range(query.case.num_seqs)]
    return [start * each for each in here], [stop * each for each in here]


def _slots_near(batch: Batch) -> Tensor:
    """The slots of the pages that the table names, of their neighbours, and of the first pages."""
    placement = batch.placement
    named = placement.table.unique()
    pages = torch.cat([named, named - 1, named + 1, torch.arange(4)]).unique()
    pages = pages[(pages >= 0) & (pages < placement.num_pages)]
    return (pages[:, None] * placement.page_size + torch.arange(placement.page_size)).flatten()


def _weights(diagnosis: Diagnosis, query: Query, slots: Tensor) -> Tensor | None:
    """Each slot's weight. Many are weighed in groups, and singly only where a group is uneven."""
    lanes = query.case.v_lanes
    depth = 1 if len(slots) <= 14 * lanes else min(-(-len(slots) // (2 * lanes)), _DEPTH)
    group = torch.arange(len(slots)) // depth
    sums = _weigh(diagnosis, query, slots, group)
    if sums is None or depth == 1 or not (sums > 0).any():
        return sums
    means = sums / group.bincount()
    usual = means[means > 0].quantile(0.75, interpolation="higher")
    weights = torch.where(means == 0, 0, usual)[group]
    uneven = ((means != 0) & ~((means / usual - 1).abs() < 0.4 / _DEPTH))[group]
    if (weights > 0).sum() <= 4 * lanes:  # too few to tell what is usual
        uneven = (means != 0)[group]
    singly = _weigh(diagnosis, query, slots, torch.where(uneven, uneven.cumsum(0) - 1, -1))
    return None if singly is None else weights.masked_scatter(uneven, singly)


def _weigh(diagnosis: Diagnosis, query: Query, slots: Tensor, group: Tensor) -> Tensor | None:
    """The weight of each group of slots. A slot of group -1 does not vote."""
    lanes, groups = query.case.v_lanes, int(group.max()) + 1
    if groups > _MOST_CALLS * lanes:
        return None
    parts = [torch.zeros(0, dtype=torch.float64)]
    for first in range(0, groups, lanes):
        votes = _VOTE * (group[:, None] == torch.arange(first, first + lanes))
        launch = _ballot(diagnosis, query, slots, votes)
        if not launch or not (after := diagnosis.peek(launch)):
            return None
        parts.append(query.pick(after)[:lanes] / (_VOTE * query.case.v_scale))
        del launch, after  # a GPU may have no room for these pools beside the next
    return torch.cat(parts)[:groups]


def _ballot(diagnosis: Diagnosis, query: Query, slots: Tensor, votes: Tensor) -> Launch | None:
    """A call in which these slots hold `votes`: in K too, since a latent cache has no other V."""
    batch, case, dtype = query.batch, query.case, query.case.formats[0].value_dtype
    k = torch.nn.functional.pad(votes, (0, case.head_size - case.v_lanes))
    k, v = (x[:, None].repeat(1, case.kv_heads, 1).to(dtype) for x in (k, votes))
    order, used = slots.argsort(), batch.placement.slots([0] * case.num_seqs, case.seq_lens)
    rows = order[torch.searchsorted(slots[order], used)].split(list(case.seq_lens))
    sequences = [
        each._replace(q=torch.zeros_like(each.q), k=_rows(k, own), v=_rows(v, own))
        for each, own in zip(batch.sequences, rows, strict=True)
    ]
    flat = case.but(outside_window=None, alibi_slopes=case.alibi_slopes and (0.0,) * case.q_heads)
    flat = flat.but(outside_mask=None, sinks=case.sinks and (0.0,) * case.q_heads)
    launch = diagnosis.launch(replace(batch, case=flat, sequences=sequences))
    if launch and query.op.kernel.names(*CACHES):
        free = ~torch.isin(slots, used)
        for side, x in zip(_sides(query, launch), [k] if case.latent else [k, v], strict=False):
            side.store(slots[free], _rows(x, free))
    return launch


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return bits(x)[index].view(x.dtype)
