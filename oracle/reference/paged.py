"""Attention of a batch over a paged cache: gather each sequence, then attend densely."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import below, has_shape
from oracle.reference.cache import Scale, dequantise
from oracle.reference.dense import Attended, attention
from oracle.reference.tables import query_rows, slots_of

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Float64, Int, Shaped
    from torch import Tensor


def paged_attention(
    q: Shaped[Tensor, "tokens q_heads head"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Float[Tensor, " q_heads"] | None = None,
    sinks: Float[Tensor, " q_heads"] | None = None,
    kv_head_mapping: Int[Tensor, " q_heads"] | None = None,
    spans: Int[Tensor, "seqs n 2"] | None = None,
    window_cuts_spans: bool = False,
    chunk_size: int | None = None,
    lookback: int = 0,
    mask: Bool[Tensor, " pairs"] | None = None,
    mask_start: Int[Tensor, " seqs+1"] | None = None,
    q_scale: Scale = 1.0,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> Attended:
    """Rows query_start[s]:query_start[s + 1] = attention(those queries, the keys of sequence s).

    Sequence s has seq_lens[s] keys, its queries' own included, and key j is in row j % page_size
    of page block_table[s, j // page_size]. No other slot or table entry is read. Without
    `query_start` each sequence has one query. Rows of no sequence get 0, and an lse of -inf.

    With `mask`, query i sees key j if mask[mask_start[s] + i seq_lens[s] + j], in place of the
    causal rule.

    Real = stored x scale. A scale is a float, one for each head, or one for each token and head.
    """
    has_shape((None, None, None), q=q)
    has_shape((None, None, None, q.shape[2]), k_cache=k_cache)
    has_shape((*k_cache.shape[:3], None), v_cache=v_cache)
    has_shape((len(seq_lens), None), block_table=block_table)
    has_shape((len(seq_lens), None, 2), spans=spans)
    if mask is not None and mask_start is None:
        raise ValueError("mask_start must be given with mask")
    q = dequantise(q, q_scale)
    result = nothing_attended(q, v_cache.shape[3])
    for s, rows in enumerate(query_rows(query_start, len(seq_lens), len(q))):
        shape, shown = (len(q[rows]), int(seq_lens[s])), None
        if mask is not None and mask_start is not None:
            shown = mask[int(mask_start[s]) :][: math.prod(shape)]
            has_shape((math.prod(shape),), mask=shown)
        result.out[rows], result.lse[rows] = attention(
            q[rows],
            read_sequence(k_cache, block_table[s], int(seq_lens[s]), k_scale),
            read_sequence(v_cache, block_table[s], int(seq_lens[s]), v_scale),
            scale=scale,
            causal=causal and mask is None,
            window=window,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            kv_head_mapping=kv_head_mapping,
            spans=None if spans is None else spans[s],
            window_cuts_spans=window_cuts_spans,
            chunk_size=chunk_size,
            lookback=lookback,
            selected=None if shown is None else shown.view(shape),
        )
    return result


def read_sequence(
    cache: Shaped[Tensor, "pages page_size kv_heads head"],
    pages: Int[Tensor, " width"],
    seq_len: int,
    scale: Scale = 1.0,
) -> Float64[Tensor, "seq_len kv_heads head"]:
    """x[j] = cache[pages[j // page_size], j % page_size] x scale, for j < seq_len."""
    num_pages, page_size = cache.shape[:2]
    slots = slots_of(pages, 0, seq_len, page_size)
    page, row = slots // page_size, slots % page_size
    below(num_pages, block_table=page)
    if isinstance(scale, torch.Tensor) and scale.ndim > 1:
        has_shape(cache.shape[:3], scale=scale)
        scale = scale[page, row]
    return dequantise(cache[page, row], scale)


def nothing_attended(q: Float64[Tensor, "tokens q_heads head"], value_size: int) -> Attended:
    """(0, -inf): the state of queries that have seen no key."""
    out = q.new_zeros((*q.shape[:2], value_size))
    return Attended(out, out.new_full(q.shape[:2], -math.inf))
