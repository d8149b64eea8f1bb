"""Mamba-2's selective state space layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, has_shape
from oracle.reference.state import Scanned

if TYPE_CHECKING:
    from jaxtyping import Float, Float64
    from torch import Tensor

_BLOCK = 32  # tokens that are summed at once. It changes nothing but the speed


def ssm(
    x: Float[Tensor, "tokens heads head"],
    dt: Float[Tensor, "tokens heads"],
    a: Float[Tensor, " heads"],
    b: Float[Tensor, "tokens groups cells"],
    c: Float[Tensor, "tokens groups cells"],
    state: Float[Tensor, "heads head cells"],
    *,
    dt_bias: Float[Tensor, " heads"] | None = None,
    skip: Float[Tensor, " heads"] | None = None,
    gate: Float[Tensor, "tokens heads head"] | None = None,
) -> Scanned:
    """One sequence. Head h reads group h // (heads / groups), and for each token in order:

    d = ln(1 + exp(dt + dt_bias));   S = exp(a d) S + d x b^T;   out = (S c + skip x) silu(gate)
    """
    has_shape((None, None, None), x=x)
    tokens, heads, head = x.shape
    has_shape((tokens, None, None), b=b)
    at_least(1, groups=(groups := b.shape[1]))
    if heads % groups:
        raise ValueError(f"b must have groups that divide the {heads} heads; got {groups}")
    has_shape(b.shape, c=c)
    has_shape(x.shape, gate=gate)
    has_shape((tokens, heads), dt=dt)
    has_shape((heads,), a=a, dt_bias=dt_bias, skip=skip)
    has_shape((heads, head, b.shape[2]), state=state)
    if (a > 0).any():
        raise ValueError(f"a must be at most 0, as -exp(A_log) is; got {a.max().item()}")
    d = softplus(dt.double() + (0 if dt_bias is None else dt_bias))
    y, state = scan(a * d, d[..., None] * x, b.double(), c.double(), state.double().clone())
    if skip is not None:
        y += skip[:, None] * x.double()
    return Scanned(y if gate is None else y * torch.nn.functional.silu(gate.double()), state)


def softplus(x: Tensor) -> Tensor:
    """ln(1 + exp(x)). torch's own gives x itself past 20."""
    return torch.logaddexp(x, torch.zeros_like(x))


def scan(
    log_decay: Float64[Tensor, "tokens heads"],
    x: Float64[Tensor, "tokens heads head"],
    b: Float64[Tensor, "tokens groups cells"],
    c: Float64[Tensor, "tokens groups cells"],
    state: Float64[Tensor, "heads head cells"],
) -> Scanned:
    """S = exp(log_decay) S + x b^T and out = S c, unrolled over blocks of tokens.

    With g the running sum of log_decay in a block, and S the state before it:

        out[t] = exp(g[t]) S c[t] + sum_{s <= t} exp(g[t] - g[s]) (c[t] . b[s]) x[s]
    """
    out, group_size = torch.empty_like(x), x.shape[1] // b.shape[1]
    for start in range(0, len(x), _BLOCK):
        rows = slice(start, start + _BLOCK)
        g, xs = log_decay[rows].cumsum(0).T[..., None], x[rows].transpose(0, 1)  # heads first
        bs, cs = (each[rows].transpose(0, 1).repeat_interleave(group_size, 0) for each in (b, c))
        decays = (g - g.mT).tril().exp().tril()  # [heads, t, s]
        out[rows] = (g.exp() * cs @ state.mT + cs @ bs.mT * decays @ xs).transpose(0, 1)
        state = torch.baddbmm(g[:, -1:].exp() * state, xs.mT * decays[:, -1:], bs)
    return Scanned(out, state)
