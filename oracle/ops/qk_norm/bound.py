"""How far a right RMS norm can be from the exact result. docs/verdicts.md derives it."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.compare import Score, within
from oracle.core.formats import FORMATS, Precision, limits
from oracle.reference.norm import rms_norm


def norm_bound(x: Tensor, y: Tensor, weight: Tensor, eps: float, precision: Precision) -> Tensor:
    """For y = x rho weight, in float64: two roundings, in either order, and a sum of squares."""
    rho = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    # Coarser operands add roundings of x, of the weight and, through the squares, of rho.
    casts = precision.result.unit + (1 + 3 * precision.rounds_inputs) * precision.operands.unit
    relative = casts + (x.shape[-1] + 8) * precision.sums.unit
    flushed = 2 * FORMATS["float32"].tiny * rho * weight.abs()
    return relative * y.abs() + 2 * precision.tiny * (1 + weight.abs()) + flushed


def judge_norm(
    name: str,
    got: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    weight_offset: float,
    precision: Precision,
) -> Score:
    x, weight = x.double(), weight.double()
    y = rms_norm(x, weight, eps=eps, weight_offset=weight_offset)
    bound = norm_bound(x, y, weight + weight_offset, eps, precision)
    if got.isinf().any():  # right where the result may round out of range
        overflows = (y.abs() + bound > limits(got.dtype)[1]) & (got == y.sign() * torch.inf)
        y = torch.where(overflows, got.double(), y)
    return within(name, got, y, bound)
