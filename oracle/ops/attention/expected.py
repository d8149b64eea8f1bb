"""The reference's result and its bound for a whole batch, in pieces of bounded size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.compare import shares
from oracle.core.expectations import AllOf, Expectations, Outputs, Within
from oracle.core.formats import FORMATS, torch_dtype
from oracle.core.op import Result
from oracle.core.paged.scales import ScaledOp
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.bound import ExactPiece, Rounding
from oracle.ops.attention.case import A, AttentionCase
from oracle.ops.attention.masks.mask import visible
from oracle.ops.attention.masks.spans import Row
from oracle.ops.attention.quantised import bound_in, largest_folded_code
from oracle.ops.attention.spread import Spread, Trend, WithinTrend, spread, trends
from oracle.reference.dense import attention_logits, capped_and_biased, softmax_average

_PIECE = {"cpu": 2**17, "cuda": 2**24}  # logits, or elements of K
_WORTH_A_GPU = 2**17
_CODES = "float8_e4m3fn"  # of a result with an `output_scale`


class Expected(NamedTuple):
    """float64, shaped like the results. Only the `judged` rows have meaning."""

    out: Tensor
    out_bound: Tensor
    lse: Tensor
    lse_bound: Tensor
    judged: Tensor
    trends: Mapping[str, Trend]  # of `out`, on ordinary data


class AttentionJudge(ScaledOp[A, Batch]):
    """The part of an attention op that judges a call, which is all that explanations need."""

    weight_bias = 0.0  # by which the op's definition lets every weight fall short
    # Ordinary data cost the most to judge, and one call of them is often judged several times.
    _last: tuple[Batch, object, Expected] | None = None

    @property
    def ragged(self) -> bool:
        """Whether the sequences of a batch may differ in their numbers of queries."""
        return "query_start" in self.named_features() and not self.options.query_lens

    def results(self, inputs: Batch) -> Sequence[Result]:
        case = inputs.case
        rows, axes = (case.rows, case.q_heads), ("token", "head")
        dtype = torch_dtype(_CODES if case.output_scale else case.dtype)
        return [
            Result("out", (*rows, case.v_lanes), dtype, axes=(*axes, "lane")),
            Result("lse", rows, torch.float32, optional=True, axes=axes),
        ]

    def expect(self, batch: Batch, *, scales_q: bool = True) -> Expected:
        case, precision = batch.case, self.precision(batch.case.dtype)
        if (last := self._last) and last[0] is batch and last[1] == (precision, scales_q):
            return last[2]
        converts = case.stored != torch_dtype(case.dtype) or precision.rounds_inputs
        rounding = Rounding(precision, converts, scales_q, case.v_scale, self.weight_bias)
        rounding = rounding._replace(folded_code=largest_folded_code(case))
        expected = _expected(batch, rounding, self.device)
        if case.ordinary:
            self._last = batch, (precision, scales_q), expected
        return expected

    def expectations(self, inputs: Batch) -> Expectations:
        expected, unit = self.expect(inputs), math.log(self.options.lse_base)
        out = Within(expected.out, expected.out_bound, expected.judged)
        trends = (WithinTrend(name, each, expected.out) for name, each in expected.trends.items())
        lse, bound = expected.lse / unit, expected.lse_bound / unit
        scale = inputs.case.output_scale
        return {
            "out": _as_codes(out, scale) if scale else AllOf(out, *trends),
            "lse": Within(lse, bound, expected.judged, secondary=True),
        }

    def defined(self, inputs: Batch, outputs: Outputs) -> Outputs:
        rows = torch.cat([each.live for each in inputs.sequences]).nonzero()[:, 0]
        return {name: outputs[name][rows] for name in ("out", "lse") if name in outputs}

    def measure(self, inputs: Batch, outputs: Outputs) -> Mapping[str, float]:
        if inputs.case.output_scale:
            return {}
        derived = replace(inputs, case=inputs.case.but(probe="normal"))  # without the spread
        strict = self.expect(derived, scales_q=False)
        share = shares(outputs["out"], strict.out, strict.out_bound)[strict.judged]
        return {"share_without_rounding_q": min(float(share.max()), 1e9)} if len(share) else {}


def _as_codes(real: Within, scale: float) -> Within:
    """A result within its bound is divided in float32, saturated, and rounded once more."""
    codes = FORMATS[_CODES]
    values, bounds = real.values / scale, real.bounds / scale
    values = values.clamp(-codes.largest, codes.largest)
    rounding = (codes.unit + 4 * FORMATS["float32"].unit) * (values.abs() + bounds) + codes.tiny
    return Within(values, bounds + rounding, real.judged)


def _expected(batch: Batch, rounding: Rounding, device: str) -> Expected:
    """On ordinary data, each bound is the smaller of the derived one and the spread of rounding."""
    case, lanes = batch.case, (batch.case.v_lanes,)
    shapes = [lanes, (), lanes, (), *(Spread.shapes(*lanes) if case.ordinary else ())]
    fields = [torch.zeros(case.rows, case.q_heads, *each, dtype=torch.float64) for each in shapes]
    judged = torch.zeros(case.rows, dtype=torch.bool)
    done: dict[tuple[int, int, Row], slice] = {}  # a large batch repeats a few sequences
    with torch.inference_mode():  # most pieces are so small that dispatch is their cost
        sequences = zip(batch.sequences, batch.row_ranges, case.span_rows, strict=True)
        for tokens, rows, spans in sequences:
            if (earlier := done.setdefault((id(tokens.q), id(tokens.table), spans), rows)) != rows:
                for field in (*fields, judged):
                    field[rows] = field[earlier]
                continue
            for queries, heads, exact in pieces(case, tokens, device, spans):
                at = slice(rows.start + queries.start, rows.start + queries.stop), heads
                parts = [*exact.result, *bound_in(case, exact, rounding)]
                parts += spread(exact, rounding) if case.ordinary else ()
                for field, part in zip(fields, parts, strict=True):
                    field[at] = part
                judged[at[0]] = exact.visible.any(1)
    for field in fields if batch.tables else ():  # a row that sees no key has no meaning
        field[~judged] = 0
    out, lse, out_bound, lse_bound, *rest = fields
    if not case.ordinary:
        return Expected(out, out_bound, lse, lse_bound, judged, {})
    allowed = Spread(*rest)
    out_bound, lse_bound = out_bound.fmin(allowed.out), lse_bound.fmin(allowed.lse)
    return Expected(out, out_bound, lse, lse_bound, judged, trends(out, allowed))


def pieces(
    case: AttentionCase, tokens: Tokens, device: str, spans: Row = ()
) -> Iterator[tuple[slice, slice, ExactPiece]]:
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
            table = None if tokens.table is None else tokens.table[rows].to(device)
            first = keys - queries + start
            yield rows, heads, _exact(case, Tokens(q[rows], k, v, table), first, heads, spans)


def _exact(case: AttentionCase, real: Tokens, first: int, heads: slice, spans: Row) -> ExactPiece:
    """The reference for queries from position `first` on, over the keys that any of them sees."""
    q, device, keys = real.q, real.q.device, len(real.k)
    within = case.key_range(first, keys, len(q), spans)
    seen = slice(within.start, within.stop)
    k, v, table = real.k[seen], real.v[seen], None if real.table is None else real.table[:, seen]
    own = torch.arange(first, first + len(q), device=device)[:, None]
    key = torch.arange(within.start, within.stop, device=device)
    distance, shown = own - key, visible(case.masks_with(spans), own, key, table)
    slopes, sinks = (_per_head(each, heads, device) for each in (case.alibi_slopes, case.sinks))
    scale, cap = case.softmax_scale, case.softcap
    products = attention_logits(q, k, distance, scale=scale)
    logits = capped_and_biased(products, distance, softcap=cap, alibi_slopes=slopes)
    reach = 0.0 if slopes is None else keys * slopes.abs()[:, None, None]
    result = softmax_average(logits, v, shown, sinks=sinks)
    return ExactPiece(q, k, v, shown, scale, cap, sinks, reach, products, logits, result)


def _per_head(values: Sequence[float] | None, heads: slice, device: torch.device) -> Tensor | None:
    if values is None:
        return None
    return torch.tensor(values[heads], dtype=torch.float64).to(device, non_blocking=True)


def _real(stored: Tensor, scale: float, device: str) -> Tensor:
    stored = stored.to(device, non_blocking=stored.is_cpu)
    if stored.is_cpu and stored.dtype == torch.float16:  # in two steps, a CPU does it faster
        stored = stored.float()
    real = stored.to(torch.float64, copy=True)
    return real if scale == 1 else real.mul_(scale)
