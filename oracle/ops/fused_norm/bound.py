"""How far a right norm with a residual, a gate or groups can be. docs/ops/norms.md derives it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.formats import FORMATS, Precision
from oracle.ops.explain.norms import Bound
from oracle.ops.fused_norm.case import FusedCase
from oracle.reference.norm import activated

_W, _FLUSHED, _ = FORMATS["float32"]


def fused_bound(plain: Bound) -> Callable[..., Tensor]:
    """The bound of `rms_norm`, given that of a plain norm."""

    def bound(
        case: FusedCase, x: Tensor, weight: Tensor, residual: Tensor | None, gate: Tensor | None,
        eps: float, weight_offset: float, exact: Tensor, precision: Precision,
    ) -> Tensor:  # fmt: skip
        if not case.fused:
            return plain(x, weight, eps, weight_offset, exact, precision)
        lanes, unit = case.group_size or len(weight), precision.operands.unit

        def groups(each: Tensor) -> Tensor:
            return each.unflatten(-1, (each.shape[-1] // lanes, lanes))

        # The norm's input is z, with an error of up to share |z| + floor.
        z, weight, size = groups(x), groups(weight), groups(exact).abs()
        share, floor = torch.zeros(()), torch.tensor(3 * _FLUSHED, dtype=torch.float64)
        if residual is not None:
            z, share = z + groups(residual), share + unit + _W
            floor = floor + groups(_rounded_inputs(x, residual, precision))
        gating = None if gate is None else _gating(groups(gate), case.activation, precision)
        if gating and case.gate_first:
            (f, f_share, f_floor), gating = gating, None
            z, share, floor = z * f, share + f_share, floor * f + z.abs() * f_floor + _FLUSHED

        rho = (z.square().mean(-1, keepdim=True) + eps).rsqrt()
        gain = rho * (weight + weight_offset).abs()
        of_rho = rho.square() * (z.square() * share + z.abs() * floor).mean(-1, keepdim=True)
        share, floor = share + of_rho, floor * gain
        if gating:
            f, f_share, f_floor = gating
            floor = floor + plain(z, weight, eps, weight_offset, torch.zeros(()), precision)
            share, floor = share + f_share + unit, floor * f + z.abs() * gain * f_floor
        total = plain(z, weight, eps, weight_offset, size, precision) + share * size + floor
        return total.flatten(-2) * (1 + 4 * unit)

    return bound


def sum_bound(x: Tensor, residual: Tensor, precision: Precision) -> Tensor:
    """For x + residual, which may be rounded to float32 first."""
    rounding = (precision.result.unit + precision.sums.unit) * (x + residual).abs()
    return rounding + _rounded_inputs(x, residual, precision) + 3 * precision.sums.tiny


def _rounded_inputs(x: Tensor, residual: Tensor, precision: Precision) -> Tensor:
    """What a sum loses if operands are coarser than the dtype. Its terms may cancel."""
    if not precision.rounds_inputs:
        return x.new_zeros(x.shape[-1])
    return 2 * precision.operands.unit * (x.abs() + residual.abs()) + 3 * precision.tiny


def _gating(gate: Tensor, activation: str, precision: Precision) -> tuple[Tensor, Tensor, Tensor]:
    """|f|, and the relative and the absolute error of a product with it."""
    unit, tiny = (precision.operands if precision.rounds_inputs else FORMATS["float32"])[:2]
    size = gate.abs()
    return activated(gate, activation).abs(), (9 + 2 * size) * unit, (1 + size) * tiny
