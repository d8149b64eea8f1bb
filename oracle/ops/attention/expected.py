"""The reference's result and its bound for a whole batch, in pieces of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.formats import Precision, torch_dtype
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.bound import Exact, Rounding, bound
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.spread import Spread, Trend, spread, trends
from oracle.reference.dense import attention_logits, softmax_average, visible_keys

_PIECE = {"cpu": 2**17, "cuda": 2**24}  # logits, or elements of K
_WORTH_A_GPU = 2**17


class Expected(NamedTuple):
    """float64, shaped like the results. Only the `judged` rows have meaning."""

    out: Tensor
    out_bound: Tensor
    lse: Tensor
    lse_bound: Tensor
    judged: Tensor
    trends: Mapping[str, Trend]  # of `out`, on ordinary data


def expect(
    batch: Batch,
    precision: Precision,
    device: str = "cpu",
    *,
    scales_q: bool = True,
    weight_bias: float = 0.0,
) -> Expected:
    """On ordinary data, each bound is the smaller of the derived one and the spread of rounding."""
    case = batch.case
    converts = case.stored != torch_dtype(case.dtype) or precision.rounds_inputs
    rounding = Rounding(precision, converts, scales_q, case.v_scale, weight_bias)
    lanes = (case.v_lanes,)
    shapes = [lanes, (), lanes, (), *(Spread.shapes(*lanes) if case.ordinary else ())]
    fields = [torch.zeros(case.rows, case.q_heads, *each, dtype=torch.float64) for each in shapes]
    judged = torch.zeros(case.rows, dtype=torch.bool)
    done: dict[tuple[int, int], slice] = {}  # a large batch repeats a few sequences
    with torch.inference_mode():  # most pieces are so small that dispatch is their cost
        for tokens, rows in zip(batch.sequences, batch.row_ranges, strict=True):
            if (earlier := done.setdefault((id(tokens.q), id(tokens.selected)), rows)) != rows:
                for field in (*fields, judged):
                    field[rows] = field[earlier]
                continue
            for queries, heads, exact in pieces(case, tokens, device):
                at = slice(rows.start + queries.start, rows.start + queries.stop), heads
                parts = [*exact.result, *bound(exact, rounding)]
                parts += spread(exact, rounding) if case.ordinary else ()
                for field, part in zip(fields, parts, strict=True):
                    field[at] = part
                judged[at[0]] = exact.visible.any(1)
    out, lse, out_bound, lse_bound, *rest = fields
    if not case.ordinary:
        return Expected(out, out_bound, lse, lse_bound, judged, {})
    allowed = Spread(*rest)
    out_bound, lse_bound = out_bound.fmin(allowed.out), lse_bound.fmin(allowed.lse)
    return Expected(out, out_bound, lse, lse_bound, judged, trends(out, allowed))


def pieces(
    case: AttentionCase, tokens: Tokens, device: str
) -> Iterator[tuple[slice, slice, Exact]]:
    """The reference on one sequence, for a range of queries and of query heads at a time."""
    queries, keys, group = len(tokens.q), len(tokens.k), case.q_heads // case.kv_heads
    if not queries or not keys:
        return
    if device != "cuda" or keys * (queries * case.q_heads + tokens.k[0].numel()) < _WORTH_A_GPU:
        device = "cpu"
    kv_step = min(max(_PIECE[device] // (keys * max(case.head_size, group)), 1), case.kv_heads)
    query_step = max(_PIECE[device] // (keys * kv_step * group), 1 + case.head_size // (8 * group))
    for kv_head in range(0, case.kv_heads, kv_step):
        kv_heads = slice(kv_head, kv_head + kv_step)
        heads = slice(kv_head * group, (kv_head + kv_step) * group)
        q = _real(tokens.q[:, heads], case.q_scale or 1.0, device)
        k = _real(tokens.k[:, kv_heads], case.k_scale, device)
        v = _real(tokens.v[:, kv_heads], case.v_scale, device)
        for start in range(0, queries, query_step):
            rows = slice(start, min(start + query_step, queries))
            selected = None if tokens.selected is None else tokens.selected[rows].to(device)
            first = keys - queries + start
            yield rows, heads, _exact(case, Tokens(q[rows], k, v, selected), first, heads)


def _exact(case: AttentionCase, real: Tokens, first: int, heads: slice) -> Exact:
    """The reference for queries from position `first` on, over the keys that any of them sees."""
    q, device, keys = real.q, real.q.device, len(real.k)
    start = max(first + 1 - case.window, 0) if case.window else 0
    stop = first + len(q) if case.causal else keys
    k, v = real.k[start:stop], real.v[start:stop]
    own = torch.arange(first, first + len(q), device=device)
    distance = own[:, None] - torch.arange(start, stop, device=device)
    visible = visible_keys(distance, causal=case.causal, window=case.window)
    if real.selected is not None:
        visible &= real.selected[:, start:stop]
    slopes, sinks = (
        None if each is None else torch.tensor(each[heads], dtype=torch.float64, device=device)
        for each in (case.alibi_slopes, case.sinks)
    )
    scale, cap = case.softmax_scale, case.softcap
    products = logits = attention_logits(q, k, distance, scale=scale)
    if cap is not None or slopes is not None:
        logits = attention_logits(q, k, distance, scale=scale, softcap=cap, alibi_slopes=slopes)
    reach = 0.0 if slopes is None else keys * slopes.abs()[:, None, None]
    result = softmax_average(logits, v, visible, sinks=sinks)
    return Exact(q, k, v, visible, scale, cap, sinks, reach, products, logits, result)


def _real(stored: Tensor, scale: float, device: str) -> Tensor:
    real = stored.to(device).to(torch.float64, copy=True)
    return real if scale == 1 else real.mul_(scale)
