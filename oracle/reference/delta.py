"""The gated delta rule: linear attention whose state is corrected towards each new value."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import has_shape
from oracle.reference.state import Scanned

if TYPE_CHECKING:
    from jaxtyping import Float, Float64
    from torch import Tensor


def delta_rule(
    q: Float[Tensor, "tokens k_heads K"],
    k: Float[Tensor, "tokens k_heads K"],
    v: Float[Tensor, "tokens v_heads V"],
    beta: Float[Tensor, "tokens v_heads"],
    log_decay: Float[Tensor, "tokens v_heads"] | Float[Tensor, "tokens v_heads K"],
    state: Float[Tensor, "v_heads V K"],
    *,
    scale: float | None = None,
    l2norm: bool = False,
) -> Scanned:
    """For each token of one sequence, in order:

        S = S diag(exp(log_decay));   S = S + beta (v - S k) k^T;   out = scale S q

    Head h reads head h // (v_heads / k_heads) of q and k. A decay is for a whole head, or for
    each of its K channels. `scale` is K^-1/2 by default. `l2norm` first makes q and k unit length.
    """
    has_shape((None, None, None), q=q, v=v)
    (tokens, k_heads, K), (_, v_heads, V) = q.shape, v.shape
    has_shape(q.shape, k=k)
    has_shape((tokens, v_heads, V), v=v)
    has_shape((tokens, v_heads), beta=beta)
    has_shape((tokens, v_heads, K)[: max(log_decay.dim(), 2)], log_decay=log_decay)
    has_shape((v_heads, V, K), state=state)
    if v_heads % k_heads:
        raise ValueError(f"v must have a multiple of k's {k_heads} heads; got {v_heads}")
    q, k = (unit_length(x) if l2norm else x.double() for x in (q, k))
    q, k = (x.repeat_interleave(v_heads // k_heads, 1)[..., None] for x in (q, k))
    decay = torch.atleast_3d(log_decay.double().exp())[:, :, None]
    S, out = state.to(torch.float64, copy=True), q.new_empty(tokens, v_heads, V, 1)
    steps = zip(q, k, v.double()[..., None], beta.double()[..., None, None], decay, strict=True)
    for t, (query, key, value, rate, kept) in enumerate(steps):
        S *= kept
        S.addcmul_(rate * (value - S.bmm(key)), key.mT)
        out[t] = S.bmm(query)
    return Scanned(out[..., 0] * (K**-0.5 if scale is None else scale), S)


def unit_length(x: Float[Tensor, "*rows K"], eps: float = 1e-6) -> Float64[Tensor, "*rows K"]:
    """x / sqrt(sum x^2 + eps)."""
    return x.double() / (x.double().square().sum(-1, keepdim=True) + eps).sqrt()


def delta_gates(
    a_log: Float[Tensor, " v_heads"],
    dt_bias: Float[Tensor, " v_heads *K"],
    raw_decay: Float[Tensor, "tokens v_heads *K"],
    raw_beta: Float[Tensor, "tokens v_heads"],
    *,
    max_beta: float = 1.0,
    min_log_decay: float | None = None,
) -> tuple[Float64[Tensor, "tokens v_heads"], Float64[Tensor, "tokens v_heads *K"]]:
    """(beta, log_decay) from a layer's projections. With x = raw_decay + dt_bias:

    log_decay = -exp(a_log) softplus(x),  or  min_log_decay sigmoid(exp(a_log) x)
    beta = max_beta sigmoid(raw_beta)

    x is for a whole head, or for each of its K channels.
    """
    has_shape((None, None), raw_beta=raw_beta)
    has_shape((*raw_beta.shape, None)[: max(raw_decay.dim(), 2)], raw_decay=raw_decay)
    has_shape(raw_beta.shape[1:], a_log=a_log)
    has_shape(raw_decay.shape[1:], dt_bias=dt_bias)
    x = raw_decay.double() + dt_bias.double()
    rate = a_log.double().exp()[:, None] if x.dim() == 3 else a_log.double().exp()
    beta = max_beta * raw_beta.double().sigmoid()
    if min_log_decay is None:
        return beta, -rate * torch.logaddexp(x, torch.zeros_like(x))
    return beta, min_log_decay * (rate * x).sigmoid()
