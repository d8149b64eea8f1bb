"""Layer norm: a plain kernel, its honest variants and its faults."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps


def layer_norm(s: Steps) -> Tensor:
    s.rows = s.x.float()
    s.mean = s.rows.mean(1, keepdim=True)
    s.variance = (s.rows - s.mean).square().mean(1, keepdim=True)
    s.unit = (s.rows - s.mean) * (s.variance + s.eps).rsqrt()
    s.y = s.unit * s.weight if s.bias is None else s.unit * s.weight + s.bias
    return s.y.to(s.x.dtype)


def _padding(s: Steps) -> float:
    """The lanes that fill a row up to a power of two, for each real lane."""
    width = s.x.shape[1]
    return 2 ** (width - 1).bit_length() / width - 1


LAYER = Plain("centred_norm", layer_norm, "x weight bias eps", {})

# fmt: off
LAYER.honest("layer_norm_rounds_first", unit=lambda s: s.unit.to(s.x.dtype))
LAYER.but(dtypes=["float32", "bfloat16"]).honest("layer_norm_of_torch",
    y=lambda s: functional.layer_norm(s.x, s.weight.shape, s.weight, s.bias, s.eps))

LAYER.fault("layer_norm_without_mean", kind.MATHS, "missing-centring", 1, mean=0.0)
LAYER.fault("layer_norm_unbiased", kind.MATHS, "wrong-divisor", 1,
    variance=lambda s: s.variance * s.x.shape[1] / max(s.x.shape[1] - 1, 1))
LAYER.fault("layer_norm_counts_padding", kind.ODD, "padded-variance", 1,
    variance=lambda s: s.variance + _padding(s) * s.mean.square())
