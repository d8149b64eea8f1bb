"""The `rms_norm` op. docs/ops/norms.md derives its bound."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.formats import FORMATS, Precision, as_float32, torch_dtype
from oracle.core.stream import Stream
from oracle.ops import fused_norm
from oracle.reference import norm
from oracle.spec import probes
from oracle.spec.case import DefinedCase
from oracle.spec.definition import op
from oracle.spec.keywords import Axis

if TYPE_CHECKING:
    from jaxtyping import Float

EPS = [as_float32(eps) for eps in (1e-6, 1e-5, 1e-5, 1e-8, 1e-12, 1e-4, 1e-3, 0.01)]
# The widths of models, and odd ones beside powers of two.
WIDTHS = (
    *(64, 80, 96, 128, 256, 384, 512, 576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880),
    *(3072, 3584, 4096, 4096, 5120, 5376, 6144, 7168, 8192, 12288, 14336, 16384, 18432),
    *(1, 2, 3, 7, 8, 17, 31, 33, 63, 65, 100, 127, 129, 255, 257, 513, 769, 1000, 1023, 1025),
    *(2049, 4095, 4097, 5126, 8191, 8193, 8199, 16385, 20000, 32768, 32771, 65536),
)


@op(
    rows=Axis(batch=True, field="tokens"),
    width=Axis(usual=WIDTHS, field="head_size"),
    eps=EPS,
    **fused_norm.SCALARS,
)
def rms_norm(
    x: Float[Tensor, "rows width"],
    weight: Float[Tensor, " width"],
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Float[Tensor, "rows width"] | None = None,
    gate: Float[Tensor, "rows width"] | None = None,
    activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Float[Tensor, "rows width"]:
    return norm.rms_norm(
        x, weight, eps=eps, weight_offset=weight_offset, residual=residual,
        gate=gate, activation=activation, gate_first=gate_first, group_size=group_size,
    )  # fmt: skip


@rms_norm.prepare
def distinct_weights(case: DefinedCase, width: int) -> dict[str, Tensor]:
    return {"weight": probes.weight(Stream(case.seed, "weight"), torch_dtype(case.dtype), width)}


def norm_bound(
    x: Tensor, weight: Tensor, eps: float, weight_offset: float, exact: Tensor, precision: Precision
) -> Tensor:
    """For exact = x rho weight: two roundings, in either order, and a sum of squares."""
    rho, weight = (x.square().mean(-1, keepdim=True) + eps).rsqrt(), (weight + weight_offset).abs()
    # Coarser operands add roundings of x, of the weight and, through the squares, of rho.
    casts = precision.result.unit + (1 + 3 * precision.rounds_inputs) * precision.operands.unit
    relative = casts + (x.shape[-1] + 8) * precision.sums.unit
    flushed = 2 * FORMATS["float32"].tiny * rho * weight
    return relative * exact.abs() + 2 * precision.tiny * (1 + weight) + flushed


fused_norm.add_to(rms_norm, norm_bound)
