"""Reads a caller's own attention call as a batch, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import bits
from oracle.core.paged.forms import number
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import slot_index
from oracle.declare import dtype_name
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase


def gathered(case: AttentionCase, placement: Placement, q: Tensor, k: Tensor, v: Tensor) -> Batch:
    """`k` and `v` view the cache as [pages, page_size, kv_heads, lanes...]."""
    firsts = case.forgotten
    slots = placement.slots(firsts, case.seq_lens)
    counts = [total - first for total, first in zip(case.seq_lens, firsts, strict=True)]
    keys, values = (_sequences(view, slots, counts, firsts) for view in (k, v))
    values = [each[..., : case.v_lanes] for each in values]
    queries = q[: sum(case.query_lens)].cpu().split(list(case.query_lens))
    return Batch(case, list(map(Tokens, queries, keys, values)), placement)


def outline(
    q: Tensor, k: Tensor, table: Tensor, seq_lens: Tensor, given: Mapping[str, Any]
) -> tuple[AttentionCase, Placement]:
    """The call's sizes, features and pages. No value of `q` or `k` is read."""
    count = int(given.get("num_seqs", len(seq_lens)))
    require(count <= min(len(seq_lens), len(table)), "block_table needs a row for each sequence")
    edges = [int(each) for each in given.get("query_start", range(count + 1))][: count + 1]
    require(
        len(edges) == count + 1 and edges[0] == 0, "query_start needs 0 and each sequence's end"
    )
    exact_rows = "num_seqs" in given or "query_start" in given or edges[-1] == len(q)
    require(
        edges[-1] <= len(q) and exact_rows, f"q has {len(q)} rows; query_start says {edges[-1]}"
    )
    quantised_q = q.itemsize == 1
    dtype = dtype_name(given["dtype"] if quantised_q else q.dtype)
    case = AttentionCase(
        dtype=dtype,
        cache_dtype="auto" if dtype_name(k.dtype) == dtype else dtype_name(k.dtype),
        heads=(q.shape[1], k.shape[2]),
        head_size=q.shape[2],
        page_size=k.shape[1],
        query_lens=tuple(stop - start for start, stop in pairwise(edges)),
        seq_lens=tuple(seq_lens[:count].tolist()),
        padding_rows=len(q) - edges[-1],
        probe="recorded",
        causal=bool(given.get("causal", True)),
        q_scale=float(given.get("q_scale", 1.0)) if quantised_q else None,
        window=int(given["window"]) if "window" in given else None,
        **_floats(given, ("scale", "softcap", "k_scale", "v_scale")),
        alibi_slopes=_per_head(given.get("alibi_slopes")),
        sinks=_per_head(given.get("sinks")),
    )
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


def _per_head(values: Any) -> tuple[float, ...] | None:
    return None if values is None else tuple(map(float, values))


def _floats(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: number(given, name, 1) for name in names if name in given}


def _sequences(view: Tensor, slots: Tensor, counts: list[int], skipped: list[int]) -> list[Tensor]:
    """Each sequence's rows, after zeros in place of the `skipped` ones."""
    rows = bits(view)[slot_index(view, slots)].flatten(2).cpu()
    return [
        torch.cat([part.new_zeros(zeros, *part.shape[1:]), part]).view(view.dtype)
        for part, zeros in zip(rows.split(counts), skipped, strict=True)
    ]
