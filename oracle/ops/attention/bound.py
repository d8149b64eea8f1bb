"""How far a right attention kernel can be from the exact result. docs/verdicts.md derives it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.core.formats import FORMATS, Precision
from oracle.reference.dense import Attended, exp_, grouped_matmul, shifted_exp

if TYPE_CHECKING:
    from jaxtyping import Bool, Float64
    from torch import Tensor

TANH = 2.0**-10  # the relative error of a GPU's approximate tanh
_JOIN = 16  # keys to a join, in a kernel that keeps a running LSE


class Rounding(NamedTuple):
    """What a kernel may round, and how coarsely."""

    precision: Precision
    converts_cache: bool  # K and V are rounded once more: dequantised, or cut to the operands
    scales_q: int = 1  # how often q is rounded again, as after a multiplication by the scale
    v_scale: float = 1.0
    weight_bias: float = 0.0  # a relative error of every weight, by the op's own definition
    folded_code: float = 0.0  # V's largest code, if its scales may be folded into the weights

    @property
    def value_unit(self) -> float:
        """The relative error of K and of V."""
        return self.converts_cache * self.precision.operands.unit


class ExactPiece(NamedTuple):
    """The reference's inputs, intermediate values and result for some queries of one sequence."""

    q: Float64[Tensor, "queries q_heads head"]
    k: Float64[Tensor, "keys kv_heads head"]
    v: Float64[Tensor, "keys kv_heads value_size"]
    visible: Bool[Tensor, "queries keys"]
    scale: float
    softcap: float | None
    sinks: Float64[Tensor, " q_heads"] | None
    reach: Float64[Tensor, "q_heads 1 1"] | float  # the largest bias that a kernel may add
    products: Float64[Tensor, "q_heads queries keys"]  # scale q.k
    logits: Float64[Tensor, "q_heads queries keys"]
    result: Attended


class RowErrors(NamedTuple):
    """The worst errors that depend only on a row's number of keys and on its LSE."""

    summing: Tensor  # relative, of a sum over the keys
    shifting: Tensor  # of a logit, from subtracting the maximum and from exp
    joining: Tensor  # of a running LSE, which is rounded at every join
    underflow: Tensor  # of the output


def row_errors(exact: ExactPiece, rounding: Rounding) -> RowErrors:
    precision, seen = rounding.precision, exact.visible.sum(-1, keepdim=True).double()
    w, size = precision.sums.unit, 2 + exact.result.lse.T[..., None].abs()
    underflow = 4 * precision.tiny + seen * FORMATS["float32"].tiny * max(1, rounding.v_scale)
    return RowErrors(
        summing=(seen + 8) * w + rounding.weight_bias,
        shifting=4 * w * (size + exact.reach),
        joining=(seen / _JOIN).floor() * FORMATS["float32"].unit * size,
        underflow=underflow + _folded_underflow(exact, rounding),
    )


def _folded_underflow(exact: ExactPiece, rounding: Rounding) -> Tensor | float:
    """A weight times its token's scale may underflow, and that error is multiplied by the code."""
    tiny = rounding.precision.weights.tiny
    if not rounding.folded_code or tiny <= FORMATS["float32"].tiny:
        return 0.0
    sizes = exact.v.abs().transpose(0, 1)
    codes = (rounding.folded_code * sizes / sizes.amax(-1, keepdim=True)).nan_to_num_(0)
    group = exact.q.shape[1] // len(codes)
    return (tiny * exact.visible.double() @ codes).repeat_interleave(group, 0)


def bound(exact: ExactPiece, rounding: Rounding) -> Attended:
    """The largest error that each element of the output and of the LSE can have."""
    precision = rounding.precision
    u, w = precision.result.unit, precision.sums.unit
    u_weight, u_value = precision.weights.unit, rounding.value_unit
    out, lse = exact.result.out.transpose(0, 1), exact.result.lse.T[..., None]
    size, (summing, shifting, joining, underflow) = out.abs(), row_errors(exact, rounding)
    logit_error = _product_error(exact, rounding).add_(shifting)
    logit_error.add_(exact.logits.abs(), alpha=4 * w)

    # A weight is largest when its own logit errs upward and all the others downward.
    logits = exact.logits.where(exact.visible, -math.inf)
    raised = logits + logit_error
    raised_lse, lowered_lse = _lse(raised, exact.sinks), _lse(logits.sub_(logit_error), exact.sinks)
    most = exp_(raised.sub_(lowered_lse).clamp_(max=300))
    flushed = most.clamp(max=precision.weights.tiny).mul_(2)
    all_flushed = flushed.sum(-1, keepdim=True)
    weight_error = flushed.addcmul_(most, exp_(logit_error.neg_()).sub_(1), value=-1)

    v = exact.v.transpose(0, 1)
    denominator = u_weight + u + summing + weight_error.sum(-1, keepdim=True)
    of_values = weight_error.addcmul_(most, u_weight + u + u_value + summing)
    second_order = 1 + 4 * max(u, u_weight, u_value)
    by_weights = grouped_matmul(of_values, v.abs()).addcmul_(denominator, size).mul_(second_order)

    # However wrong its weights, an average stays among its values.
    slack = 2 * (u_weight + u) + u_value + 3 * summing + (2 * shifting).expm1()
    by_values = _spread(v, out, slack, has_sink=exact.sinks is not None)

    lse_error = raised_lse - lse + u_weight + 2 * summing + shifting + all_flushed + joining
    out_error = torch.fmin(by_weights, by_values)
    out_error.addcmul_(joining.expm1(), size.add_(out_error)).add_(underflow)
    return Attended(out_error.transpose(0, 1), lse_error[..., 0].T)


def _product_error(exact: ExactPiece, rounding: Rounding) -> Tensor:
    """The error of scale q.k, or of its capped value."""
    precision, scale, cap = rounding.precision, exact.scale, exact.softcap
    w = precision.sums.unit
    q, k = exact.q.abs().transpose(0, 1), exact.k.abs().permute(1, 2, 0)
    roundings = (rounding.scales_q + rounding.converts_cache) * precision.operands.unit
    relative = (roundings + (q.shape[-1] + 8) * w) * scale
    # Each lane of q errs by its share of `relative`, and each lane of either by a subnormal's step.
    error = grouped_matmul(relative * q + precision.tiny, k)
    error += precision.tiny * scale * q.sum(-1, keepdim=True)
    if cap is None:
        return error
    size = exact.products.abs().div_(cap)
    lowered = torch.sub(size, error, alpha=1 / cap).tanh_()
    return size.tanh_().mul_(1 + TANH).sub_(lowered).add_(8 * w).mul_(cap)


def _spread(v: Tensor, out: Tensor, slack: Tensor, *, has_sink: bool) -> Tensor:
    """The distance from the output to the farthest value, plus `slack` of the largest one."""
    group = len(out) // len(v)
    low, high = (x.repeat_interleave(group, 0) for x in (v.amin(1, True), v.amax(1, True)))
    if has_sink:  # whose value is 0
        low, high = low.clamp(max=0), high.clamp(min=0)
    return torch.maximum(high - out, out - low).addcmul_(slack, torch.maximum(high, -low))


def _lse(logits: Tensor, sinks: Tensor | None) -> Tensor:
    weights, peak = shifted_exp(logits)
    total = weights.sum(-1, keepdim=True).log_().add_(peak)
    return total if sinks is None else torch.logaddexp(total, sinks[:, None, None])
