"""Reads a caller's own attention call as a batch, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oracle.core.case import require
from oracle.core.formats import bits
from oracle.core.paged.forms import int32, number, vector
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import Side
from oracle.declare import dtype_name
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import PER_HEAD, AttentionCase

_SCALARS = ("scale", "softcap", "k_scale", "v_scale", "output_scale")


class Outline(NamedTuple):
    """A call's sizes, features, pages and tables."""

    case: AttentionCase
    placement: Placement
    tables: list[Tensor] | None


def gathered(outline: Outline, q: Tensor, sides: Sequence[Side]) -> Batch:
    """The call's sequences, from all of q and the K and V of its cache."""
    case, placement, tables = outline
    batch, firsts = Batch(case, [], placement), case.forgotten
    slots = placement.slots(firsts, case.seq_lens)
    counts = [total - first for total, first in zip(case.seq_lens, firsts, strict=True)]
    keys = _sequences(sides[0].read(slots), counts, firsts)
    values = keys if case.latent else _sequences(sides[1].read(slots), counts, firsts)
    sequences = []
    for s, rows in enumerate(batch.row_ranges):
        table = tables[s] if tables else None
        k, v = (_without_stale(x, table) for x in (keys[s], values[s][..., : case.v_lanes]))
        sequences.append(Tokens(q[rows].cpu(), k, v, table))
    return replace(batch, sequences=sequences)


def outline(
    q: Tensor,
    k: Tensor,
    table: Tensor,
    seq_lens: Tensor,
    given: Mapping[str, object],
    case_type: Callable[..., AttentionCase] = AttentionCase,
) -> tuple[AttentionCase, Placement]:
    """The call's sizes, features and pages. No value of `q` or `k` is read."""
    given = {name: value for name, value in given.items() if value is not None}
    count = int(number(given, "num_seqs", len(seq_lens)))
    require(count <= min(len(seq_lens), len(table)), "block_table needs a row for each sequence")
    edges = _query_start(given, len(q), len(seq_lens), count)
    quantised_q = q.itemsize == 1
    dtype = dtype_name(given["dtype"] if quantised_q else q.dtype)
    case = case_type(
        dtype=dtype,
        cache_dtype="auto" if dtype_name(k.dtype) == dtype else dtype_name(k.dtype),
        heads=(q.shape[1], k.shape[2]),
        head_size=q.shape[2],
        page_size=k.shape[1],
        query_lens=tuple(stop - start for start, stop in pairwise(edges)),
        seq_lens=tuple(seq_lens[:count].tolist()),
        padding_rows=len(q) - edges[-1],
        probe="recorded",
        q_scale=number(given, "q_scale") if quantised_q else None,
        **{name: number(given, name) for name in _SCALARS if name in given},
        **{name: _floats(vector(given, name)) for name in PER_HEAD},
    )
    for mask in case.masks:
        case = mask.read(case, given)
    case.validate()
    require(
        case.pages(case.max_seq_len) <= table.shape[1], "block_table is too narrow for seq_lens"
    )
    placement = Placement(table[:count].long().cpu(), case.page_size, len(k))
    # The pages left of the window may have been given back.
    slots = placement.slots(case.forgotten, case.seq_lens)
    inside = (slots >= 0) & (slots < len(k) * case.page_size)
    require(inside.all(), f"block_table names a page outside the cache's {len(k)}")
    return case, placement


def tables_of(case: AttentionCase, given: Mapping[str, object]) -> list[Tensor] | None:
    """Each sequence's table, if one of the call's masks is data."""
    tables = next(filter(None, (mask.read_tables(case, given) for mask in case.masks)), None)
    require(not tables or any(each.any() for each in tables), "no query has a key")
    return tables


def _query_start(given: Mapping[str, object], rows: int, seqs: int, count: int) -> list[int]:
    """That of the first `count` sequences. Without one, each has 1 query or `max_query_len`."""
    most, query_start = int(number(given, "max_query_len")), vector(given, "query_start")
    if query_start is None:
        query_start = torch.arange(count + 1) * (most if most * seqs == rows else 1)
    edges = query_start[: count + 1].tolist()
    whole = len(edges) == count + 1 and edges[0] == 0
    require(whole, "query_start needs 0 and each sequence's end")
    exact = "num_seqs" in given or "query_start" in given or edges[-1] == rows
    require(edges[-1] <= rows and exact, f"q has {rows} rows; query_start says {edges[-1]}")
    return edges


def by_position(given: Mapping[str, object], slots: Tensor, pool: int) -> dict[str, object]:
    """A call with `topk_slots` as one with `topk_indices`, in pages of one token.

    A sequence's keys are the slots that its queries name, and then one for each further query,
    so that the causal rule hides none of those.
    """
    placed = [name for name in ("window", "alibi_slopes") if given.get(name) is not None]
    require(not placed, f"{' and '.join(placed)} needs positions: pass topk_indices as well")
    require(not slots.is_floating_point(), "topk_slots must be a tensor of integers, [tokens, k]")
    require((slots < pool).all(), f"topk_slots names a slot outside the cache's {pool:,}")
    slots, query_start = slots.long().cpu(), vector(given, "query_start")
    each = max(int(number(given, "max_query_len")), 1)
    seqs = len(slots) // each if query_start is None else len(query_start) - 1
    edges = _query_start(given, len(slots), seqs, int(number(given, "num_seqs", seqs)))
    indices, rows = torch.full_like(slots, -1), []
    for start, stop in pairwise(edges):
        own = slots[start:stop]
        used = own[own >= 0].unique()
        indices[start:stop] = torch.searchsorted(used, own.contiguous()).where(own >= 0, -1)
        spare = stop - start - (len(used) > 0)
        rows.append(torch.cat([used, used.new_full((spare,), int(slots.max().clamp(min=0)))]))
    batch = {"block_table": pad_sequence(rows, batch_first=True), "query_start": int32(edges)}
    return {**given, **batch, "seq_lens": int32(map(len, rows)), "topk_indices": indices}


def _floats(values: Tensor | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(map(float, values.tolist()))


def _without_stale(x: Tensor, table: Tensor | None) -> Tensor:
    """A key that the table shows to no query may hold NaN, which must not reach the bound."""
    if table is None:
        return x
    return (
        bits(x).masked_fill(~table.any(0)[:, None, None] & ~x.float().isfinite(), 0).view(x.dtype)
    )


def _sequences(stored: Tensor, counts: list[int], skipped: list[int]) -> list[Tensor]:
    """Each sequence's rows, after zeros in place of the `skipped` ones."""
    rows = bits(stored)
    return [
        torch.cat([part.new_zeros(zeros, *part.shape[1:]), part]).view(stored.dtype)
        for part, zeros in zip(rows.split(counts), skipped, strict=True)
    ]
