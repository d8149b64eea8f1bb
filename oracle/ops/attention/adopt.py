"""Reads a caller's own attention call as a batch, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import bits
from oracle.core.paged.forms import number, vector
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import slot_index
from oracle.declare import dtype_name
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import PER_HEAD, AttentionCase

_SCALARS = ("scale", "softcap", "k_scale", "v_scale")


def gathered(
    case: AttentionCase, placement: Placement, stored: Tokens, given: Mapping[str, object]
) -> Batch:
    """`stored` has all of q, and views of the cache as [pages, page_size, kv_heads, lanes...]."""
    batch, firsts = Batch(case, [], placement), case.forgotten
    slots = placement.slots(firsts, case.seq_lens)
    counts = [total - first for total, first in zip(case.seq_lens, firsts, strict=True)]
    keys, values = (_sequences(view, slots, counts, firsts) for view in (stored.k, stored.v))
    sequences = []
    for rows, own_k, own_v in zip(batch.row_ranges, keys, values, strict=True):
        tables = (mask.read_table(given, rows, len(own_k)) for mask in case.masks)
        table = next((each for each in tables if each is not None), None)
        k, v = _without_stale(own_k, table), _without_stale(own_v[..., : case.v_lanes], table)
        sequences.append(Tokens(stored.q[rows].cpu(), k, v, table))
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
    query_start = vector(given, "query_start")
    edges = [*range(count + 1)] if query_start is None else query_start[: count + 1].tolist()
    require(
        len(edges) == count + 1 and edges[0] == 0, "query_start needs 0 and each sequence's end"
    )
    exact_rows = "num_seqs" in given or "query_start" in given or edges[-1] == len(q)
    require(
        edges[-1] <= len(q) and exact_rows, f"q has {len(q)} rows; query_start says {edges[-1]}"
    )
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


def _floats(values: Tensor | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(map(float, values.tolist()))


def _without_stale(x: Tensor, table: Tensor | None) -> Tensor:
    """A key that the table shows to no query may hold NaN, which must not reach the bound."""
    if table is None:
        return x
    return (
        bits(x).masked_fill(~table.any(0)[:, None, None] & ~x.float().isfinite(), 0).view(x.dtype)
    )


def _sequences(view: Tensor, slots: Tensor, counts: list[int], skipped: list[int]) -> list[Tensor]:
    """Each sequence's rows, after zeros in place of the `skipped` ones."""
    rows = bits(view)[slot_index(view, slots)].flatten(2).cpu()
    return [
        torch.cat([part.new_zeros(zeros, *part.shape[1:]), part]).view(view.dtype)
        for part, zeros in zip(rows.split(counts), skipped, strict=True)
    ]
