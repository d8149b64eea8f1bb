"""Norms with a residual, a gate or groups: a plain kernel, its honest variants and its faults."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.slips import dense, rounded


def fused_norm(s: Steps) -> Tensor:
    """It leaves the sum in the residual, and returns the norm."""
    s.sum = s.x.float() if s.residual is None else s.x.float() + s.residual
    s.input = s.sum
    s.factor = 1.0
    if s.gate is not None:
        s.g = s.gate.float()
        s.sigmoid = s.g.sigmoid()
        s.factor = s.g * s.sigmoid if s.activation == "silu" else s.sigmoid
    s.before, s.after = (s.factor, 1.0) if s.gate_first else (1.0, s.factor)
    s.lanes = s.group_size or s.x.shape[1]
    s.groups = (s.input * s.before).unflatten(1, (s.x.shape[1] // s.lanes, s.lanes))
    s.mean = s.groups.square().mean(2, keepdim=True)
    s.unit = (s.groups * (s.mean + s.eps).rsqrt()).flatten(1)
    s.gain = s.weight.float() + s.weight_offset
    s.weighted = s.unit * s.gain
    s.y = (s.weighted * s.after).to(s.x.dtype)
    s.stored = s.sum.to(s.x.dtype)
    if s.residual is not None and s.stores:
        s.arguments["residual"].copy_(s.stored)
    return s.y


def _rounded(*steps: str) -> dict[str, object]:
    return {x: lambda s, x=x: rounded(getattr(s, x), s.x.dtype) for x in steps}


def _overwrite_x(s: Steps) -> None:
    s.x.copy_(s.y)


_OFF = dict.fromkeys(("residual", "gate", "gate_first", "group_size"))
_DEFAULTS = dict(_OFF, activation="silu", weight_offset=0, stores=True)
_PLAIN = Plain("rms_norm", fused_norm, "x weight eps", _DEFAULTS)
ADD = _PLAIN.but("residual")
GATED = _PLAIN.but("gate activation gate_first group_size")

# fmt: off
ADD.honest("add_norm_returns_both", stores=False, result=lambda s: (s.y, s.stored))
ADD.but(weight_offset=1).honest("add_norm_in_place", result=_overwrite_x,
    **_rounded("input", "unit"))
GATED.honest("gated_norm_every_rounding", **_rounded("unit", "weighted"))
GATED.but("residual", dtypes=["float32", "bfloat16"]).honest("gated_norm_with_residual",
    sigmoid=lambda s: 1 / (1 + (s.g * -1.4426950408889634).exp2()), **_rounded("input"))

ADD.fault("residual_keeps_x_alone", kind.IGNORED, "wrong-residual", 1, stored=lambda s: s.x)
ADD.fault("squares_before_the_sum", kind.MATHS, "misordered-residual", 1,
    mean=lambda s: s.x.float().square().mean(1)[:, None, None])
ADD.fault("residual_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2,
    residual=lambda s: dense(s.residual))
ADD.fault("residual_stored_to_lane_8192", kind.ODD, "unwritten-output", 1,
    stored=lambda s: torch.cat([s.stored[:, :8192], s.residual[:, 8192:]], 1))
GATED.fault("gate_always_last", kind.IGNORED, "misordered-gate", 1, gate_first=False)
GATED.fault("gate_always_silu", kind.IGNORED, "wrong-activation", 1, activation="silu")
GATED.fault("sigmoid_overflows", kind.RANGE, "overflow", 1,
    sigmoid=lambda s: s.g.exp() / (1 + s.g.exp()))
GATED.fault("groups_share_weights", kind.MATHS, "misordered-weights", 1,
    gain=lambda s: s.gain[: s.lanes].repeat(len(s.gain) // s.lanes))
GATED.fault("group_divided_by_width", kind.MATHS, "wrong-divisor", 1,
    mean=lambda s: s.mean / s.groups.shape[1])
