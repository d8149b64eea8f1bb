"""Plain attention under spans, chunks or a custom mask, with narrow V, and sparse MLA."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from oracle.tools.zoo import attention
from oracle.tools.zoo.attention import DECODE, MLA, PREFILL
from oracle.tools.zoo.caches import open_cache
from oracle.tools.zoo.entry import Plain, Steps

_OFF = dict.fromkeys(("spans", "window_cuts_spans", "chunk_size", "mask")) | {"lookback": 0}


def masked_attention(s: Steps) -> Tensor:
    """Plain attention's steps, with other logits."""
    open_cache(s, s.q.shape[2])
    s.heads, s.softmax_scale = s.q.shape[1], s.scale
    s.output = s.q.new_zeros((*s.q.shape[:2], s.v_view.shape[3]))
    s.lses = s.q.new_zeros(s.q.shape[:2], dtype=torch.float32) if s.lse is None else s.lse
    for sequence in attention.sequences(s):
        s.seq, s.first, s.count, s.length = sequence
        if not s.count or not s.length:
            continue
        attention.gather(s)
        for tile in torch.arange(s.count, device=s.q.device).split(s.query_tile):
            s.i = tile
            attention.score(s)
            s.seen = seen(s)
            s.visible = s.seen
            s.logits = s.capped.masked_fill(~s.seen, -math.inf)
            attention.split(s)
            attention.combine(s)
    return s.output


def drafts(s: Steps) -> Tensor | None:
    """Every sequence has `max_query_len` queries."""
    s.query_start = torch.arange(len(s.seq_lens) + 1) * s.max_query_len
    return attention.paged_attention(s)


def seen(s: Steps) -> Tensor:
    """[queries, length], for one tile of queries."""
    visible = s.past & s.near
    if s.chunk_size:
        s.chunk = s.p // s.chunk_size
        s.oldest = (s.chunk - s.lookback) * s.chunk_size
        visible = visible & (s.j >= s.oldest)
    if s.spans is not None:
        s.own_spans = s.spans[s.seq].long()
        s.used = s.own_spans[s.own_spans[:, 0] < s.own_spans[:, 1]]
        s.holds_query = (s.used[:, 0] <= s.p) & (s.p <= s.used[:, 1])
        s.holds_key = (s.used[:, :1] <= s.j) & (s.j <= s.used[:, 1:])
        s.together = s.holds_query.float() @ s.holds_key.float() > 0
        s.opened = s.together & s.near if s.window_cuts_spans else s.together
        visible = visible | s.opened
    if s.mask is not None:
        s.mask_rows = s.mask_start[s.seq].long() + s.i[:, None] * s.length
        s.shown = s.mask[(s.mask_rows + s.j).clamp(max=len(s.mask) - 1)]
        visible = s.shown
    return visible


def sparse_mla(s: Steps) -> Tensor:
    """Each query gathers the rows in its list, and all its heads attend to them."""
    s.output = s.q.new_zeros((*s.q.shape[:2], s.value_size))
    size = s.kv_cache.shape[1]
    for sequence in attention.sequences(s):
        s.seq, s.first, s.count, s.length = sequence
        for rows in torch.arange(s.first, s.first + s.count, device=s.q.device).split(16):
            s.picks = (s.topk_indices if s.topk_slots is None else s.topk_slots)[rows].long()
            s.valid = s.picks >= 0
            s.entry = s.picks.clamp(min=0) // size
            s.page = s.block_table[s.seq, s.entry].long() if s.topk_slots is None else s.entry
            s.gathered = s.kv_cache[s.page, s.picks.clamp(min=0) % size].to(s.real)
            s.keys = s.gathered.masked_fill(~s.valid[..., None], 0)
            s.queries = s.q[rows].to(s.real) * s.scale
            s.logits = (s.queries @ s.keys.mT).masked_fill(~s.valid[:, None], -math.inf)
            s.weights = (s.logits - s.logits.amax(2, keepdim=True)).exp()
            s.rows = s.weights @ s.keys[..., : s.value_size] / s.weights.sum(2, keepdim=True)
            s.output[rows] = s.rows.to(s.q.dtype)
    return s.output


_MASKED = Plain("paged_attention", masked_attention, PREFILL.wants, {**PREFILL.defaults, **_OFF})
SPANS = _MASKED.but("window spans window_cuts_spans")
CHUNKS = _MASKED.but("chunk_size lookback")
CUSTOM = _MASKED.but("mask mask_start")
EVERY_MASK = SPANS.but("chunk_size lookback mask mask_start causal softcap sinks lse")
NARROW = PREFILL.but("window sinks", head_sizes=[96, 192], value_sizes=[64, 128])
DRAFTS = Plain("paged_attention", drafts, DECODE.wants, DECODE.defaults).but(
    "max_query_len", query_lens=[2, 3, 4]
)
SPARSE_MLA = Plain(
    "mla_attention", sparse_mla, f"{MLA.wants} topk_indices", {**MLA.defaults, "topk_slots": None}
)
SPARSE_SLOTS = SPARSE_MLA.but("topk_slots", without="topk_indices")
