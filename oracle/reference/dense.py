"""Attention of one sequence, dense and in float64. Every other form reduces to this."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import below, has_shape
from oracle.reference.masks import near_chunk, same_span

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Float64, Int
    from torch import Tensor


class Attended(NamedTuple):
    """An attention state: the output, and the natural log of the softmax's denominator."""

    out: Float64[Tensor, "queries q_heads value_size"]
    lse: Float64[Tensor, "queries q_heads"]


def attention(
    q: Float[Tensor, "queries q_heads head"],
    k: Float[Tensor, "keys kv_heads head"],
    v: Float[Tensor, "keys kv_heads value_size"],
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Float[Tensor, " q_heads"] | None = None,
    sinks: Float[Tensor, " q_heads"] | None = None,
    kv_head_mapping: Int[Tensor, " q_heads"] | None = None,
    spans: Int[Tensor, "n 2"] | None = None,
    window_cuts_spans: bool = False,
    chunk_size: int | None = None,
    lookback: int = 0,
    positions: Int[Tensor, " queries"] | None = None,
    selected: Bool[Tensor, "queries keys"] | None = None,
) -> Attended:
    """out[i, h] = sum_j softmax_j(z[i, h, j]) v[j, g], over the keys j that query i may see.

    Head h reads KV head g = h // (q_heads / kv_heads), or `kv_head_mapping[h]`. The queries are
    the last tokens of the sequence, unless `positions` places them. `selected` hides further
    keys. `scale` defaults to head^-1/2. A query that sees no key gives 0.

    A query also sees every key of its own span; with `window_cuts_spans`, only those less than
    `window` before it. With `chunk_size` it sees only its own chunk and the `lookback` before.
    """
    has_shape((None, None, None), q=q)
    has_shape((None, None, q.shape[2]), k=k)
    has_shape((*k.shape[:2], None), v=v)
    has_shape(q.shape[1:2], alibi_slopes=alibi_slopes, sinks=sinks, kv_head_mapping=kv_head_mapping)
    k, v = mapped_heads(k, kv_head_mapping), mapped_heads(v, kv_head_mapping)
    if positions is None:
        positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    position, key = positions[:, None], torch.arange(len(k), device=q.device)
    distance = position - key
    visible = visible_keys(distance, causal=causal, window=window)
    if chunk_size is not None:
        visible = visible & near_chunk(position, key, chunk_size, lookback)
    if spans is not None:
        uncut = visible_keys(distance, causal=False, window=window if window_cuts_spans else None)
        visible = visible | (same_span(position, key, spans) & uncut)
    if selected is not None:
        visible = visible & selected
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    z = attention_logits(q, k, distance, scale=scale, softcap=softcap, alibi_slopes=alibi_slopes)
    return softmax_average(z, v, visible, sinks=sinks)


def mapped_heads(
    x: Float[Tensor, "keys kv_heads head"], kv_head_mapping: Int[Tensor, " q_heads"] | None
) -> Float[Tensor, "keys heads head"]:
    """The KV head that each query head reads, or x itself where there is no mapping."""
    if kv_head_mapping is None:
        return x
    below(x.shape[1], kv_head_mapping=kv_head_mapping)
    return x[:, kv_head_mapping]


def visible_keys(
    distance: Int[Tensor, "queries keys"], *, causal: bool = True, window: int | None = None
) -> Bool[Tensor, "queries keys"]:
    """0 <= p - j < window, where `distance` holds p - j: a query's position less a key's.

    A window of W shows W keys, the query's own among them. Without `causal`, so is every later key.
    """
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for off; got {window}")
    visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return visible if window is None else visible & (distance < window)


def attention_logits(
    q: Float[Tensor, "queries q_heads head"],
    k: Float[Tensor, "keys kv_heads head"],
    distance: Int[Tensor, "queries keys"],
    *,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Float[Tensor, " q_heads"] | None = None,
) -> Float64[Tensor, "q_heads queries keys"]:
    """z = softcap tanh(scale q.k / softcap) - slope (p - j). The bias is not scaled or capped."""
    z = scale * grouped_matmul(q.double().transpose(0, 1), k.double().permute(1, 2, 0))
    return capped_and_biased(z, distance, softcap=softcap, alibi_slopes=alibi_slopes)


def capped_and_biased(
    z: Float64[Tensor, "q_heads queries keys"],
    distance: Int[Tensor, "queries keys"],
    *,
    softcap: float | None = None,
    alibi_slopes: Float[Tensor, " q_heads"] | None = None,
) -> Float64[Tensor, "q_heads queries keys"]:
    """The logits for the scaled products z."""
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive, or None for off; got {softcap}")
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if alibi_slopes is not None:
        z = z - alibi_slopes.double()[:, None, None] * distance
    return z


def softmax_average(
    z: Float64[Tensor, "q_heads queries keys"],
    v: Float[Tensor, "keys kv_heads value_size"],
    visible: Bool[Tensor, "queries keys"],
    *,
    sinks: Float[Tensor, " q_heads"] | None = None,
) -> Attended:
    """lse = ln(exp(sink) + sum_j exp(z_j)) and out = sum_j exp(z_j - lse) v_j, over visible j.

    A sink is a logit without a value. A key that a query does not see may hold anything, even NaN.
    """
    weights, peak = shifted_exp(z.where(visible, -math.inf))
    lse = peak + weights.sum(-1, keepdim=True).log()
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None, None])
    v = v.double().transpose(0, 1)
    out = grouped_matmul(weights, v)
    if out.sum().isnan():  # as 0 x NaN, a value may have reached queries that do not see it
        seen = grouped_matmul(visible.double().expand_as(z), (~v.isfinite()).double())
        out = out.where(seen > 0, grouped_matmul(weights, v.where(v.isfinite(), 0)))
    out = out * (peak - lse).exp().where(visible.any(-1, keepdim=True), 0)
    return Attended(out.transpose(0, 1), lse[..., 0].T)


def shifted_exp(
    z: Float64[Tensor, "*rows keys"],
) -> tuple[Float64[Tensor, "*rows keys"], Float64[Tensor, "*rows 1"]]:
    """exp(z - peak), and the peak: each row's largest z, or 0 if that is not finite."""
    peak = z.amax(-1, keepdim=True).nan_to_num(0, 0, 0) if z.shape[-1] else z.sum(-1, keepdim=True)
    return exp_(z - peak), peak


def exp_(x: Tensor) -> Tensor:
    """exp in place. On a CPU, torch's own takes five times as long where it underflows."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def grouped_matmul(
    a: Float64[Tensor, "q_heads rows inner"], b: Float64[Tensor, "kv_heads inner columns"]
) -> Float64[Tensor, "q_heads rows columns"]:
    """a[h] @ b[h // group]: consecutive query heads share one KV head."""
    (q_heads, rows, inner), (kv_heads, _, columns) = a.shape, b.shape
    if q_heads % kv_heads:
        raise ValueError(f"kv_heads ({kv_heads}) must divide q_heads ({q_heads})")
    stacked = a.reshape(kv_heads, q_heads // kv_heads * rows, inner)
    return (stacked @ b).reshape(q_heads, rows, columns)
