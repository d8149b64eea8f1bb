"""How far a right rotation can be from the exact result. docs/ops/rope.md derives it."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.expectations import Expectations, Within
from oracle.core.formats import FORMATS, Precision
from oracle.ops.rope.case import Rotation
from oracle.reference.rotary import rope


def rope_bound(
    x: Tensor, y: Tensor, cos_sin: Tensor, interleaved: bool, precision: Precision
) -> Tensor:
    """For y = a cos - b sin, the table, each product and the sum may be rounded.

    `cos_sin` has a row for each token. Lanes that do not turn are copies.
    """
    size, unit = cos_sin.shape[1], precision.operands.unit
    relative = (2 + precision.rounds_inputs) * unit + 2 * precision.sums.unit
    errors = cos_sin.double().abs() * (relative * (1 + 4 * unit)) + 2 * precision.tiny
    bound = turned_sizes(x, errors, interleaved)
    bound[..., :size].add_(y[..., :size].abs(), alpha=precision.result.unit).add_(
        5 * precision.tiny
    )
    tiny = precision.tiny if precision.rounds_inputs else FORMATS["float32"].tiny
    bound[..., size:].mul_(unit * precision.rounds_inputs).add_(tiny)
    return bound


def turned_sizes(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """|a cos| + |b sin| for the lanes that turn, and |x| for the others."""
    size, sizes = cos_sin.shape[1], x.double().abs()
    cos, sin = cos_sin[:, None].abs().unflatten(2, (2, size // 2)).unbind(2)
    shape, axis = ((size // 2, 2), -1) if interleaved else ((2, size // 2), -2)
    lanes = sizes[..., :size].unflatten(2, shape)
    lanes.copy_(lanes * cos.unsqueeze(axis) + lanes.flip(axis) * sin.unsqueeze(axis))
    return sizes


def turned(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    return rope(x, torch.arange(len(x)), cos_sin, interleaved=interleaved)


def expect_rope(rotation: Rotation, precision: Precision) -> Expectations:
    cos_sin, interleaved = rotation.angles(), rotation.case.interleaved

    def expect(x: Tensor) -> Within:
        y = turned(x, cos_sin, interleaved)
        return Within(y, rope_bound(x, y, cos_sin, interleaved, precision))

    return {"q": expect(rotation.q), "k": expect(rotation.k)}
