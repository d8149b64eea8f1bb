"""The `centred_norm` op, which is a layer norm. docs/ops/norms.md derives its bound."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.formats import FORMATS, Precision
from oracle.ops.rms_norm import EPS, WIDTHS, distinct_weights
from oracle.reference import norm
from oracle.spec.definition import op
from oracle.spec.keywords import Axis

if TYPE_CHECKING:
    from jaxtyping import Float


@op(rows=Axis(batch=True, field="tokens"), width=Axis(usual=WIDTHS, field="head_size"), eps=EPS)
def centred_norm(
    x: Float[Tensor, "rows width"],
    weight: Float[Tensor, " width"],
    bias: Float[Tensor, " width"] | None = None,
    eps: float = 1e-5,
) -> Float[Tensor, "rows width"]:
    return norm.layer_norm(x, weight, bias, eps=eps)


centred_norm.prepare(distinct_weights)


@centred_norm.bound
def bound(x: Tensor, weight: Tensor, eps: float, exact: Tensor, precision: Precision) -> Tensor:
    """The variance may come from two passes or from a running update."""
    u, w = max(precision.result, precision.operands).unit, precision.sums.unit
    summing = (x.shape[-1] + 8) * w + precision.rounds_inputs * precision.operands.unit
    centred = (x - x.mean(-1, keepdim=True)).abs()
    variance = centred.square().mean(-1, keepdim=True)
    of_centred = summing * (x.abs().mean(-1, keepdim=True) + x.abs())
    deviation = variance.sqrt() + of_centred.square().mean(-1, keepdim=True).sqrt()
    of_variance = (1 + summing) * deviation.square() - variance
    rho, most = ((each.clamp(min=0) + eps).rsqrt() for each in (variance, variance - of_variance))
    of_rho = (most - rho).maximum(rho - (variance + of_variance + eps).rsqrt())
    of_unit = (of_centred + 2 * FORMATS["float32"].tiny) * most + centred * of_rho
    roundings = (3 * u + 8 * w) * centred * rho + 2 * precision.tiny
    return (1 + 4 * u) * (
        (of_unit + roundings) * weight.abs() + u * exact.abs()
    ) + 2 * precision.tiny


@centred_norm.mistake("missing-centring", "The mean is not taken off: this is an RMS norm.")
def uncentred(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return norm.rms_norm(x, weight, eps=eps) + (0 if bias is None else bias)


@centred_norm.mistake("wrong-divisor", "The variance is divided by the width less 1.")
def unbiased(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    kept = 1 - 1 / x.shape[-1]
    return norm.layer_norm(x, weight * kept**0.5, bias, eps=eps * kept)


@centred_norm.mistake("padded-variance", "The zeros that pad a row count in its variance.")
def padded(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    width, mean = x.shape[-1], x.mean(-1, keepdim=True)
    padding = 2 ** (width - 1).bit_length() - width
    variance = ((x - mean).square().sum(-1, keepdim=True) + padding * mean.square()) / width
    return (x - mean) * (variance + eps).rsqrt() * weight + (0 if bias is None else bias)
