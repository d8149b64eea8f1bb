"""How far a right merge can be from the exact result. docs/ops.md derives it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from oracle.core.compare import Score, within
from oracle.core.formats import FORMATS, Precision
from oracle.core.op import Outputs
from oracle.core.violation import Violation
from oracle.ops.merge_states.case import States
from oracle.reference.merge import merge_states

_W = FORMATS["float32"].unit


def judge_merge(states: States, outputs: Outputs, base: float, precision: Precision) -> Score:
    nats = math.log(base)
    lses = torch.stack([states.lse_a, states.lse_b]).double() * nats
    out, lse = merge_states(states.out_a, lses[0], states.out_b, lses[1])
    empty = lses.isinf()
    shares = (lses - lse).exp().masked_fill(empty, 0)
    drift = 6 * _W * (3 + lses.abs().masked_fill(empty, 0).sum(0))  # of an exponent, in float32
    score = _judge_out(outputs["out"], out, states, shares, drift, precision)
    if "lse" not in outputs:
        return score
    bound = drift + precision.weights.unit + 2 * precision.sums.unit
    return score | Score(within("lse", outputs["lse"], lse / nats, bound / nats).share)


def _judge_out(
    got: Tensor, out: Tensor, states: States, shares: Tensor, drift: Tensor, precision: Precision
) -> Score:
    """A kernel may take one side's weight as 1 less the other's, but always the same side's."""
    a, b = (x.double().abs_().nan_to_num_(0, 0) for x in (states.out_a, states.out_b))
    share_a, share_b = shares[..., None]
    unit = precision.weights.unit
    relative = (1 + 4 * unit) * (
        drift.expm1()[..., None]
        + 3 * unit
        + (1 + precision.rounds_inputs) * precision.operands.unit
        + 4 * precision.sums.unit
    )
    floor = 4 * _W + 2 * precision.weights.tiny
    bound = out.abs().mul_(precision.result.unit).add_(4 * precision.tiny)
    bound.addcmul_(a, relative * share_a + floor).addcmul_(b, relative * share_b + floor)
    empty_a, empty_b = (lse.isinf()[..., None] for lse in (states.lse_a, states.lse_b))
    try:
        return within("out", got, out, bound.addcmul(b, relative * share_a * ~empty_b))
    except Violation:
        return within("out", got, out, bound.addcmul(a, relative * share_b * ~empty_a))
