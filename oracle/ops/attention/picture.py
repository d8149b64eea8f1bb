"""The keys that the worst query should see against those that it does, page by page."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.explain import Diagnosis
from oracle.core.figures import EXTRA, MASKED, MISSED, SEEN, STATES, TWICE, Keys, Page
from oracle.core.violation import Violation
from oracle.ops.attention.expected import AttentionJudge
from oracle.ops.attention.explain import worst_query
from oracle.ops.attention.explain.query import Query
from oracle.ops.attention.explain.slots import Census, census

_MOST_CELLS = 32  # of a page
_MOST_PAGES = 6


def keys_seen(op: AttentionJudge, violation: Violation, caller: Caller) -> Keys | None:
    diagnosis = Diagnosis(op, violation, caller)
    if not (query := worst_query(op, diagnosis)) or not (found := census(diagnosis, query)):
        return None
    size = query.case.page_size
    ids, states = _states(query, found)
    step = -(-size // _MOST_CELLS)
    cells = torch.nn.functional.max_pool1d(states.float(), step, ceil_mode=True).long()
    pages = [
        Page(
            ids[column],
            column * size if column * size < query.keys else None,
            "".join(STATES[state] for state in cells[column].tolist()),
        )
        for column in _worth_showing(cells)
    ]
    return Keys(query.name.rstrip(","), query.keys, size, step, pages, len(ids) - len(pages))


def _states(query: Query, found: Census) -> tuple[list[int], Tensor]:
    """The sequence's pages, then others that got weight, and the state of each of their slots."""
    size, right = query.case.page_size, query.terms.seen
    own = query.batch.placement.table[query.sequence, : query.case.pages(query.keys)].tolist()
    ids = own + sorted({slot // size for slot in found.foreign} - set(own))
    states = torch.zeros(len(ids), size, dtype=torch.int64)
    keys = states.view(-1)[: query.keys]
    for state, where in {
        MASKED: ~right,
        SEEN: right,
        TWICE: found.seen > 1,
        EXTRA: ~right & (found.seen > 0),
        MISSED: right & (found.seen == 0),
    }.items():
        keys[where] = STATES.index(state)
    column_of = {page: column for column, page in enumerate(ids)}
    for slot in found.foreign:
        states[column_of[slot // size], slot % size] = STATES.index(EXTRA)
    return ids, states


def _worth_showing(cells: Tensor) -> list[int]:
    """The first page that is wrong, both ends, where the pattern changes, then any others."""
    changes = (cells[1:] != cells[:-1]).any(1).nonzero()[:, 0].tolist()
    wrong = (cells > STATES.index(SEEN)).any(1).nonzero()[:, 0].tolist()
    edges = [column + side for column in changes for side in (0, 1)]
    ranked = dict.fromkeys([*wrong[:1], 0, len(cells) - 1, *edges, *wrong, *range(len(cells))])
    return sorted(list(ranked)[:_MOST_PAGES])
