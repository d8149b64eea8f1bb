"""torch's composite operators, spelt out in the steps at which a kernel may round.

torch has decompositions of its own, which serve for all others. Those of the operators here would
cost each worker a second of imports, or end in primitives that hide a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

aten = torch.ops.aten
Dims = int | list[int] | None


def _peak(x: Tensor, dim: Dims) -> Tensor:
    return x.amax(() if dim is None else dim, keepdim=True).nan_to_num(neginf=0)


def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    peak = _peak(x, dim)
    total = (x - peak).exp().sum(dim, keepdim).log()
    return total + peak.reshape(total.shape)


def _log_softmax(x: Tensor, dim: int, _: bool = False) -> Tensor:
    """A kernel may also subtract the LSE, which it holds in float32 at the size of the peak."""
    peak = _peak(x, dim)
    shifted = x - peak
    return shifted - shifted.exp().sum(dim, keepdim=True).log() + _lse_rounding(peak)


def _softmax(x: Tensor, dim: int, _: object = False) -> Tensor:
    peak = _peak(x, dim)
    weights = (x - peak).exp()
    return weights / (weights.sum(dim, keepdim=True) * _lse_rounding(peak).exp())


def _lse_rounding(peak: Tensor) -> Tensor:
    """Exactly 0, but with the error of a float32 sum at the size of `peak`."""
    return torch.stack([peak, -peak]).sum(0) / 8


def _var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    degrees = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    variance = (x - mean).square().sum(dim, keepdim) / degrees
    return variance, mean.reshape(variance.shape)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = _var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _vector_norm(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return x / 2 * (1 + (x / math.sqrt(2)).erf())


def _add_product(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product + (bias if beta == 1 else beta * bias)


FORMULAS: dict[object, Callable[..., object]] = {
    aten._softmax: _softmax,
    aten._safe_softmax: lambda x, dim, dtype=None: _softmax(x, dim).nan_to_num(0),
    aten._log_softmax: _log_softmax,
    aten.logsumexp: _logsumexp,
    aten.logaddexp: lambda a, b: _logsumexp(torch.stack(torch.broadcast_tensors(a, b)), 0),
    aten.var_mean: _var_mean,
    aten.var: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    aten.native_layer_norm: _layer_norm,
    aten.linalg_vector_norm: _vector_norm,
    aten.silu: lambda x: x * x.sigmoid(),
    aten.gelu: _gelu,
    aten.lerp: lambda a, b, weight: a + weight * (b - a),
    aten.addcmul: lambda x, a, b, *, value=1: x + value * a * b,
    aten.addcdiv: lambda x, a, b, *, value=1: x + value * a / b,
    aten.addmm: _add_product,
    aten.baddbmm: _add_product,
}
