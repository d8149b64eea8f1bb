"""The bound of `ssm`, for one sequence. docs/ops/mamba.md derives it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from oracle.core.formats import FORMATS, Precision
from oracle.ops.state.conv import is_whole, silu_error
from oracle.ops.state.running import decay_error
from oracle.reference.ssm import scan, softplus
from oracle.reference.state import Scanned

# In the exact probe, dt + dt_bias is one of the first two, and a is 0 or the third.
WRITES, RESTS, ERASES = 32, -256, -8
MOST_UNITS = 256  # every dtype holds the whole numbers up to this
_W = FORMATS["float32"].unit


def bounds(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    earlier: Mapping[str, Tensor],
    exact: tuple[Tensor, Tensor],
    precision: Precision,
) -> Scanned:
    """The error of S c and of S, then that of the skip and the gate."""
    shift = 0 if dt_bias is None else dt_bias
    raw = dt + shift
    drift = decay_error(a * softplus(raw), a * softplus(earlier["dt"] + shift))
    sizes = x.abs(), b.abs(), c.abs(), state.abs()
    counts = _counts(raw, a, *sizes, precision)
    out, stored = (_counting if counts else _running)(raw, a, drift, *sizes, precision)
    if skip is not None:
        rounded = precision.rounds_inputs * precision.operands.unit
        out += (4 * _W + rounded) * skip.abs()[:, None] * sizes[0]
    if gate is not None:
        factor = torch.nn.functional.silu(gate).abs()
        ungated = (exact[0] / factor).abs().nan_to_num(0, 0, 0)
        out = out * factor + (ungated + out) * silu_error(gate.abs(), factor)
    return Scanned(*(each.nan_to_num(math.inf, math.inf) for each in (out, stored)))


def _running(
    raw: Tensor, a: Tensor, drift: Tensor, x: Tensor, b: Tensor, c: Tensor, state: Tensor,
    precision: Precision,
) -> Scanned:  # fmt: skip
    """All terms of a recurrence of sizes have one sign, so its worst error is that of the run in
    which every d and every decay is as large as a kernel may make it.
    """
    d = softplus(raw)
    d_error = 4 * _W * (1 + d + raw.abs())
    drift = drift + a.abs() * d_error + (precision.sums.unit - _W)
    size = scan(a * d, d[..., None] * x, b, c, state)
    most = scan(a * d + drift, ((d + d_error) * drift.exp())[..., None] * x, b, c, state)
    roundings = 3 * (1 + precision.rounds_inputs) * precision.operands.unit
    grown = 1 + roundings + (b.shape[2] + 8) * precision.sums.unit

    # An operand that underflows is off by eta, and meets at most these other factors.
    key = b.amax(2).repeat_interleave(len(a) // b.shape[1], 1)
    query = c.sum(2).repeat_interleave(len(a) // b.shape[1], 1)
    met = (((1 + d) * (1 + key))[..., None] * (1 + x)).cumsum(0) + 1 + state.amax(2)
    floor = precision.tiny * met
    return Scanned(
        grown * most.out - size.out + floor * (1 + query[..., None]),
        grown * most.state - size.state + floor[-1, ..., None],
    )


def _counts(
    raw: Tensor, a: Tensor, x: Tensor, b: Tensor, c: Tensor, state: Tensor, precision: Precision
) -> bool:
    """Whether the layer only counts, in whole numbers that every operand can hold."""
    writes = raw == WRITES
    if not ((writes | (raw == RESTS)).all() and ((a == 0) | (a == ERASES)).all()):
        return False
    one_hot = all(is_whole(each) and each.sum(2).max() <= 1 for each in (b, c))
    if not (one_hot and is_whole(WRITES * x) and is_whole(state)):
        return False
    units = (WRITES * x * writes[..., None]).flatten(1).unflatten(1, (b.shape[1], -1))
    total = state + torch.einsum("tgl,tgn->gln", units, b).reshape(state.shape)
    return bool(total.max() <= min(MOST_UNITS, 1 / precision.operands.unit))


def _counting(
    raw: Tensor, a: Tensor, drift: Tensor, x: Tensor, b: Tensor, c: Tensor, state: Tensor,
    precision: Precision,
) -> Scanned:  # fmt: skip
    """Rounding a value that lies near a whole number at most doubles its error."""
    d = WRITES * (raw == WRITES).double()
    size = scan(a * d, d[..., None] * x, b, c, state)
    share = (2 * drift.amax(0)).expm1() + (MOST_UNITS + 16) * _W  # by head, before any rounding
    share = (share + (7 * share).clamp(max=3 * precision.operands.unit))[:, None]
    floor = MOST_UNITS * _W
    return Scanned(share * size.out + floor, share[..., None] * size.state + floor)
