"""Choosing the keys that a sparse attention reads: the indexer's logits, and their top k."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, below, has_shape, not_negative
from oracle.reference.tables import query_rows

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Int32
    from torch import Tensor


def candidates(
    scores: Float[Tensor, "rows columns"],
    lengths: Int[Tensor, " rows"],
    row_starts: Int[Tensor, " rows"] | None = None,
) -> Float64[Tensor, "rows longest"]:
    """scores[r, row_starts[r] + i] for i < lengths[r], and NaN from there on."""
    has_shape((None, None), scores=scores)
    has_shape((len(scores),), lengths=lengths, row_starts=row_starts)
    starts = torch.zeros_like(lengths) if row_starts is None else row_starts
    not_negative(lengths=lengths, row_starts=starts)
    if len(past := (starts.long() + lengths > scores.shape[1]).nonzero()):
        raise ValueError(f"lengths must end within {scores.shape[1]} columns; see row {past[0, 0]}")
    index = torch.arange(max([1, *lengths.tolist()]), device=scores.device)
    live = index < lengths[:, None]
    found = scores.gather(1, (starts[:, None] + index) * live).double()
    if (found.isnan() & live).any():
        raise ValueError("scores must not be NaN among a row's candidates")
    return found.masked_fill(~live, math.nan)


def top_k(
    scores: Float[Tensor, "rows columns"],
    lengths: Int[Tensor, " rows"],
    k: int,
    row_starts: Int[Tensor, " rows"] | None = None,
    *,
    ties: str = "first",
) -> Int32[Tensor, "rows k"]:
    """The indices of each row's min(k, length) largest candidates, from the largest on, then -1.

    They count from the row's start. Of equal scores the "first" or the "last" are taken, and -0
    equals 0.
    """
    at_least(1, k=k)
    if ties not in ("first", "last"):
        raise ValueError(f'ties must be "first" or "last"; got {ties!r}')
    cost = 0 - candidates(scores, lengths, row_starts)  # has no -0, and NaN sorts last
    order = (cost if ties == "first" else cost.flip(1)).sort(stable=True).indices[:, :k]
    order = order if ties == "first" else cost.shape[1] - 1 - order
    picks = torch.nn.functional.pad(order, (0, k - order.shape[1]))
    return picks.masked_fill(torch.arange(k, device=picks.device) >= lengths[:, None], -1).int()


def indexer_logits(
    q: Float[Tensor, "tokens heads head"],
    weights: Float[Tensor, "tokens heads"],
    k_cache: Float[Tensor, "pages page_size head"],
    k_scale_cache: Float[Tensor, "pages page_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
) -> Float64[Tensor, "tokens width*page_size"]:
    """out[t, j] = scale[j] sum_h weights[t, h] max(0, q[t, h] . k[j]), for j up to t's position.

    A sequence's queries are its last tokens. Later columns are -inf, and no other slot is read.
    """
    has_shape((None, None, None), q=q)
    has_shape(q.shape[:2], weights=weights)
    has_shape((None, None, q.shape[2]), k_cache=k_cache)
    has_shape(k_cache.shape[:2], k_scale_cache=k_scale_cache)
    has_shape((len(seq_lens), None), block_table=block_table)
    pages, page_size = k_scale_cache.shape
    starts = page_size * torch.arange(block_table.shape[1], device=seq_lens.device)
    below(pages, block_table=block_table[starts < seq_lens[:, None]])
    room, spans = len(starts) * page_size, query_rows(query_start, len(seq_lens), len(q))
    out = torch.full((len(q), room), -math.inf, dtype=torch.float64, device=q.device)
    for table, rows, keys in zip(block_table.long(), spans, seq_lens.tolist(), strict=True):
        if not (new := rows.stop - rows.start) <= keys <= room:
            raise ValueError(f"seq_lens must cover {new} new tokens and fit {room}; got {keys}")
        own = table[: -(-keys // page_size)]
        k, scale = (x[own].flatten(0, 1)[:keys].double() for x in (k_cache, k_scale_cache))
        scores = (q[rows].double() @ k.T).relu()  # [new, heads, keys]
        logits = (weights[rows, None].double() @ scores)[:, 0] * scale
        later = torch.ones_like(logits, dtype=torch.bool).triu(keys - new + 1)
        out[rows, :keys] = logits.masked_fill(later, -math.inf)
    return out
