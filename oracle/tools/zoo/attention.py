"""Plain attention, split over the keys, in each of its forms."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from oracle.tools.zoo.caches import CACHE_DEFAULTS, EIGHT_BITS, open_cache, read, store
from oracle.tools.zoo.entry import Plain, Steps

_OFF = "scale query_start window softcap alibi_slopes sinks num_seqs kv_head_mapping topk_indices"
_DEFAULTS = {
    **CACHE_DEFAULTS,
    **dict.fromkeys([*_OFF.split(), "out", "lse", "tmp_output"]),
    "causal": True,
    "q_scale": 1.0,
    "partition_size": 512,
    "query_tile": 128,
    "lse_base": math.e,
}


def paged_attention(s: Steps) -> Tensor | None:
    open_cache(s, s.q.shape[2])
    return attend(s)


def mla_attention(s: Steps) -> Tensor | None:
    s.k_view = s.kv_cache[:, :, None]
    s.v_view = s.k_view[..., : s.value_size]
    s.page_rows = s.kv_cache.shape[1]
    return attend(s)


def write_attention(s: Steps) -> Tensor | None:
    open_cache(s, s.q.shape[2])
    slots = torch.full((len(s.key),), -1, device=s.q.device)
    for sequence in sequences(s):
        s.seq, s.first, s.count, s.length = sequence
        s.new = torch.arange(s.length - s.count, s.length, device=s.q.device)
        pages = s.block_table[s.seq, s.new // s.page_rows].long()
        slots[s.first : s.first + s.count] = pages * s.page_rows + s.new % s.page_rows
    s.slots = slots
    store(s, s.key, s.value, s.slots)
    return attend(s)


def sequences(s: Steps) -> list[tuple[int, int, int, int]]:
    """Each sequence's index, its first row in q, and its numbers of queries and of keys."""
    lengths = s.seq_lens.tolist()[: None if s.num_seqs is None else int(s.num_seqs)]
    starts = range(len(lengths) + 1) if s.query_start is None else s.query_start.tolist()
    return [(i, starts[i], starts[i + 1] - starts[i], length) for i, length in enumerate(lengths)]


def attend(s: Steps) -> Tensor | None:
    s.tokens, s.heads, s.head = s.q.shape
    s.softmax_scale = s.head**-0.5 if s.scale is None else s.scale
    shape = (s.tokens, s.heads, math.prod(s.v_view.shape[3:]))
    s.output = s.q.new_zeros(shape) if s.out is None else s.out
    s.lses = s.q.new_zeros(shape[:2], dtype=torch.float32) if s.lse is None else s.lse
    s.batch = [each for each in sequences(s) if each[2] and each[3]]
    for sequence in s.batch:
        s.seq, s.first, s.count, s.length = sequence
        gather(s)
        for tile in torch.arange(s.count, device=s.q.device).split(s.query_tile):
            s.i = tile
            score(s)
            split(s)
            combine(s)
    return s.output if s.out is None else None


def gather(s: Steps) -> None:
    """One sequence's keys and values: [length, kv_heads, head]."""
    s.j = torch.arange(s.length, device=s.q.device)
    s.entry = s.j // s.page_rows
    s.page = s.block_table[s.seq, s.entry].long()
    s.row = s.j % s.page_rows
    s.stored_k = read(s.k_view, s.page, s.row)
    s.stored_v = read(s.v_view, s.page, s.row)
    heads = slice(None) if s.kv_head_mapping is None else s.kv_head_mapping.long()
    s.keys = s.stored_k.to(s.real)[:, heads] * s.k_scale
    s.values = s.stored_v.to(s.real)[:, heads] * s.v_scale
    s.group = s.heads // s.keys.shape[1]


def score(s: Steps) -> None:
    """The logits of one tile of queries: [heads, queries, length]."""
    s.p = (s.length - s.count + s.i)[:, None]
    s.behind = s.p - s.j
    s.past = (s.behind >= 0) | (not s.causal)
    s.near = s.behind < (s.window or math.inf)
    s.visible = s.past & s.near
    if s.topk_indices is not None:
        s.picks = s.topk_indices[s.first + s.i].long()
        chosen = s.visible.new_zeros((len(s.i), s.length + 1))
        s.visible &= chosen.scatter_(1, s.picks.where(s.picks >= 0, s.length), True)[:, :-1]
    s.queries = s.q[s.first + s.i].to(s.real) * s.q_scale
    grouped = s.queries.unflatten(1, (-1, s.group))
    s.dots = torch.einsum("nkgd,jkd->kgnj", grouped, s.keys).flatten(0, 1)
    s.scaled = s.dots * s.softmax_scale
    s.capped = s.softcap * (s.scaled / s.softcap).tanh() if s.softcap else s.scaled
    s.bias = 0 if s.alibi_slopes is None else -s.alibi_slopes.float()[:, None, None] * s.behind
    s.logits = (s.capped + s.bias).to(s.real).masked_fill(~s.visible, -math.inf)


def split(s: Steps) -> None:
    """Each split's maximum, sum and normalised output: [heads, queries, splits(, head)]."""
    s.split = min(s.partition_size, len(s.j))
    spare = -len(s.j) % s.split
    s.tiles = pad(s.logits, (0, spare), value=-math.inf).unflatten(2, (-1, s.split))
    s.peaks = s.tiles.amax(3)
    s.shifted = s.tiles - s.peaks.nan_to_num(neginf=0)[..., None]
    s.exps = s.shifted.exp()
    s.sums = s.exps.sum(3)
    s.weights = s.exps
    s.safe_values = s.values.masked_fill(~s.visible.any(0)[:, None, None], 0)
    s.v_tiles = pad(s.safe_values, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, s.split))
    grouped = s.weights.unflatten(0, (-1, s.group))
    s.totals = torch.einsum("kgnrt,rtkd->kgnrd", grouped, s.v_tiles).flatten(0, 1)
    s.partials = s.totals / s.sums.masked_fill(s.sums == 0, 1)[..., None]
    if s.tmp_output is not None:
        s.buffers = [(s.max_logits, s.peaks), (s.exp_sums, s.sums), (s.tmp_output, s.partials)]
        for buffer, part in s.buffers:
            buffer[s.seq, :, : part.shape[2]] = part[:, 0]


def combine(s: Steps) -> None:
    """Join the splits and the sink, and store the tile's rows."""
    off = s.peaks.new_full((s.heads,), -math.inf)
    s.sink = (off if s.sinks is None else s.sinks.to(s.real))[:, None]
    s.peak = s.peaks.amax(2).maximum(s.sink).nan_to_num(neginf=0)
    s.masses = s.sums * (s.peaks - s.peak[..., None]).exp()
    s.mass = s.masses.sum(2) + (s.sink - s.peak).exp()
    s.shares = s.masses / s.mass.masked_fill(s.mass == 0, 1)[..., None]
    s.rows = (s.shares[..., None] * s.partials).sum(2).transpose(0, 1)
    s.row_lse = (s.peak + s.mass.log()).T / math.log(s.lse_base)
    s.at = s.first + s.i
    s.output[s.at], s.lses[s.at] = s.rows.to(s.output.dtype), s.row_lse.float()


_BATCH = "block_table seq_lens scale"
_FEATURES = "window softcap alibi_slopes sinks"
DECODE = Plain("paged_attention", paged_attention, f"q k_cache v_cache {_BATCH}", _DEFAULTS)
PREFILL = DECODE.but("query_start")
ATTENTION = PREFILL.but(_FEATURES)
ATTENTION_8 = ATTENTION.but("k_scale v_scale", cache_dtypes=["auto", *EIGHT_BITS])
WITH_LSE = ATTENTION.but("out lse")
WRITE_ATTENTION = Plain("write_attention", write_attention, f"{PREFILL.wants} key value", _DEFAULTS)
PARTITIONED = Plain(
    "partitioned_decode",
    paged_attention,
    f"{DECODE.wants} partition_size exp_sums max_logits tmp_output",
    _DEFAULTS,
)
MLA = Plain(
    "mla_attention", mla_attention, f"q kv_cache query_start {_BATCH} value_size", _DEFAULTS
)
SPARSE = Plain("sparse_attention", paged_attention, f"{PREFILL.wants} topk_indices", _DEFAULTS)
