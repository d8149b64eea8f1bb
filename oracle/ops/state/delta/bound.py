"""How far a right kernel of `delta_rule` can be off. docs/ops/state.md derives both bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from oracle.core.formats import FORMATS, Precision
from oracle.ops.state.delta.case import gates, given
from oracle.ops.state.delta.probes import ERASE, MOST_UNITS, RAW_ERASE
from oracle.ops.state.running import decay_error, decayed_sums, window_sums
from oracle.reference.delta import unit_length

_W = FORMATS["float32"].unit
_CHUNK = 128  # tokens, at most
_SLACK = _CHUNK * 2 * MOST_UNITS * 16 * _W  # of a dictionary's entry, in units: 1/64
_NEAR = 1e-8  # as near to 0 or 1 as a sigmoid of 32 or a normalised 16 is


def bounds(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    beta: Tensor | None,
    log_decay: Tensor | None,
    channel_log_decay: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    raw_decay: Tensor | None,
    raw_beta: Tensor | None,
    channel_dt_bias: Tensor | None,
    channel_raw_decay: Tensor | None,
    scale: float,
    l2norm: bool,
    max_beta: float,
    min_log_decay: float | None,
    precision: Precision,
    earlier: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor]:
    raw = a_log, dt_bias, raw_decay, raw_beta, channel_dt_bias, channel_raw_decay
    beta, decays = gates(beta, log_decay, channel_log_decay, *raw, max_beta, min_log_decay)
    decays, (q, k) = torch.atleast_3d(decays), (unit_length(x) if l2norm else x for x in (q, k))
    # A floor lets a kernel weigh q and k by factors that cancel, also where nothing decays.
    factored = decays.shape[2] > 1 and min_log_decay is not None
    if _is_dictionary(q, k, v, state, beta, decays, precision):
        lanes = _factored_lanes(decays) | factored
        return _of_dictionary(q, k, v, state, beta, scale, lanes, precision)
    before = earlier.get("log_decay", earlier.get("channel_log_decay", decays[:0]))
    drift = decay_error(decays.amin(2), torch.atleast_3d(before).nan_to_num(0, 0, 0).amin(2))
    if a_log is not None:
        x = torch.atleast_3d(given(raw_decay, channel_raw_decay) + given(dt_bias, channel_dt_bias))
        drift = drift + _of_raw_decay(a_log[:, None], x, decays, min_log_decay).amax(2)
    q, k = (x.norm(dim=2).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    lost, least = torch.zeros_like(drift), 2.0**-100
    if factored and min_log_decay is not None:
        lost = _of_factors(decays)
        # Factored about the middle of 16 tokens, k is weighed by the fall over 8 of them.
        least = max(least, FORMATS["float32"].tiny * math.exp(min(-8 * min_log_decay, 40)))
    errors = drift + 2 * lost, lost, least
    return _running(q, k, v, state, beta, decays.amax(2), *errors, scale, precision)


def _running(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    drift: Tensor,
    lost: Tensor,
    least: float,
    scale: float,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    """By row of the state, in 2-norms over K. Here q and k are lengths, [tokens, v_heads]."""
    K, u, w = state.shape[2], max(precision.operands, precision.weights).unit, precision.sums.unit
    reflected = beta * (k * (1 + 2 * u)).square() - 1  # above 1 only for beta near 2
    f = ((log_decay.exp() + _W) * reflected.clamp(min=1))[..., None]
    v = v.abs()
    size = decayed_sums(f, (beta * k)[..., None] * v, start := state.norm(dim=2))
    peak = torch.stack([start, size.amax(0), v.amax(0)]).amax(0)
    tiny = max(precision.tiny, precision.weights.tiny, least)
    underflow = 2 * tiny * (math.sqrt(K) + _CHUNK) * (1 + peak)
    kept = _W * torch.cat([start[None], size[:-1]])  # by a decay that is a float32 rounding off
    error = decayed_sums(f, (8 * u + 2 * (K + 8) * w + drift)[..., None] * size + kept + underflow)
    out = abs(scale) * q[..., None] * error
    out += (1 + abs(scale)) * (underflow + lost[..., None] * size)
    return out, (error[-1] + u * size[-1])[..., None]


def _of_factors(log_decay: Tensor) -> Tensor:
    """How much of a q or k can underflow, where a floor on the decays lets a kernel factor them.

    It then weighs one side of a product by exp(sum), over 16 tokens, and the other by exp(-sum).
    """
    growth = window_sums(-log_decay.amin(2), 16).clamp(max=80).exp()
    return math.sqrt(log_decay.shape[2]) * FORMATS["float32"].tiny * growth


def _of_raw_decay(a_log: Tensor, x: Tensor, log_decay: Tensor, least: float | None) -> Tensor:
    """The error of a log decay that the kernel computes in float32."""
    rate, of_rate = a_log.exp(), (4 + 2 * a_log.abs()) * _W
    if least is not None:
        return -least * ((rate * x).abs().clamp(max=4) * of_rate + 8 * _W)
    return 4 * _W * (rate * (1 + x.abs()) - log_decay) - log_decay * of_rate


def _is_dictionary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    precision: Precision,
) -> bool:
    """Whether every partial result is a whole number that the operands' format holds."""
    if max(precision.operands, precision.weights).unit > 2**-8 or precision.sums.unit > _W:
        return False
    for x in (beta, q, k):
        if not torch.minimum(x.abs(), (x - 1).abs()).max() <= _NEAR:
            return False
    erased = torch.minimum((log_decay - ERASE).abs(), (log_decay - RAW_ERASE).abs()) <= _NEAR
    return bool(
        max(q.sum(2).max(), k.sum(2).max()) < 1.5
        and (erased | (log_decay.abs() <= _NEAR / 2**10)).all()
        and decay_error(erased.double(), log_decay[:0]).max() <= 16 * _W * 3  # two in a chunk
        and v.abs().max() <= MOST_UNITS
        and v.equal(v.round())
        and state.abs().max() <= MOST_UNITS + _SLACK
        and (state - state.round()).abs().max() <= _SLACK
    )


def _factored_lanes(log_decay: Tensor) -> Tensor:
    """bool [v_heads, lanes]: those with an erasure whose two factors float32 can hold."""
    return ((log_decay - RAW_ERASE).abs() <= _NEAR).any(0) & (log_decay.shape[2] > 1)


def _of_dictionary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    beta: Tensor,
    scale: float,
    factored: Tensor,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    """Only factors and a scale that is no power of two round, an old value and its correction."""
    error = _SLACK + 3 * (state - state.round()).abs().max()
    u = max(precision.operands, precision.weights).unit
    peak = torch.maximum(v.abs().amax(0), state.abs().amax(2))
    of_read, of_stored = error, error
    if factored.any():
        q, k = (x.round().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        writes = _most_writes(k * beta.round()[..., None]).clamp(min=1) * factored
        of_read = error + 16 * u * peak * (q * writes).sum(2, keepdim=True)
        of_stored = error + 16 * u * peak[..., None] * writes[-1, :, None]
    u *= math.frexp(abs(scale))[0] != 0.5
    underflow = 3 * MOST_UNITS * precision.tiny
    return abs(scale) * (of_read + 3 * u * peak) + underflow, of_stored


def _most_writes(written: Tensor) -> Tensor:
    """For each token, head and key: the most writes that one chunk can have held so far.

    A chunk adds up its corrected values as they were rounded, so no write undoes another's error.
    """
    return window_sums(written, _CHUNK).cummax(0).values
