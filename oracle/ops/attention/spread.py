"""How far honest rounding spreads attention on ordinary data. docs/spread.md derives it.

The bound lets all roundings err the same way. Here they are noise: each is uniform within its
unit, and equal values round alike. Nothing but `Trend.excess` looks at a kernel's result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from oracle.core.compare import Score, shares
from oracle.core.expectations import Expectation, Outputs
from oracle.core.violation import Violation
from oracle.ops.attention.bound import TANH, ExactPiece, Rounding, RowErrors, row_errors
from oracle.reference.dense import grouped_matmul

if TYPE_CHECKING:
    from jaxtyping import Float64

TRIALS = 16
DEVIATIONS = 7  # that an element may be off by
# A trend may be off by more, since only the trials tell its deviation. Heads are many.
CALL_DEVIATIONS, HEAD_DEVIATIONS = 8, 12
_SPLIT = 16  # keys in the smallest split whose output a kernel may store


class Spread(NamedTuple):
    """What a right kernel's results may be off by, and each row's part in the two trends."""

    out: Float64[Tensor, "queries q_heads value_size"]
    lse: Float64[Tensor, "queries q_heads"]
    slope: Float64[Tensor, "queries q_heads value_size"]  # d output / d ln(scale)
    weights: Float64[Tensor, "queries q_heads 2 value_size"]
    # Under those weights: a unit of the trend, the steady error, the variance, each trial's error.
    sums: Float64[Tensor, "queries q_heads 2 3+trials"]

    @staticmethod
    def shapes(lanes: int) -> list[tuple[int, ...]]:
        """Of each field, for one head of one query."""
        return [(lanes,), (), (lanes,), (2, lanes), (2, 3 + TRIALS)]


class Trend(NamedTuple):
    """A factor that many elements have in common: those of each head, and then all of them."""

    direction: Float64[Tensor, "queries q_heads value_size"]  # the error, per unit of excess
    weights: Float64[Tensor, "queries q_heads value_size"]
    signal: Float64[Tensor, " q_heads+1"]  # the direction under the weights
    allowance: Float64[Tensor, " q_heads+1"]

    def excess(self, error: Tensor) -> Float64[Tensor, " q_heads+1"]:
        """By how much the factor exceeds 1, by weighted least squares."""
        along = (self.weights * error).where(self.weights != 0, 0)
        return (_pooled(along.sum(2)) / self.signal).nan_to_num(0)


@dataclass(frozen=True)
class WithinTrend(Expectation):
    """The factor that the errors have in common is no larger than rounding makes it."""

    title: str
    trend: Trend
    exact: Tensor

    def check(self, name: str, outputs: Outputs) -> Score:
        excess, allowance = self.trend.excess(outputs[name] - self.exact), self.trend.allowance
        share = shares(excess, torch.zeros_like(excess), allowance)
        if share.max() <= 1:
            return Score(float(share.max()))
        at = -1 if share[-1] > 1 else int(share.argmax())
        facts = (
            f"Over {'all heads' if at < 0 else f'head {at}'}, {name} fits a {self.title} of"
            f" {1 + excess[at]:.4f} times the right one, expected 1 +- {allowance[at]:.2g}."
        )
        raise Violation("wrong value", facts, trend=self.title)


def trends(out: Tensor, whole: Spread) -> dict[str, Trend]:
    """The gain of the output and the scale of the logits, for a whole call and its exact `out`."""
    found = {}
    for index, (name, direction) in enumerate({"gain": out, "scale": whole.slope}.items()):
        signal, steady, variance, *trials = _pooled(whole.sums[:, :, index]).T
        variance = variance.maximum(torch.stack(trials).square().mean(0))
        deviations = torch.tensor([HEAD_DEVIATIONS] * out.shape[1] + [CALL_DEVIATIONS])
        allowance = (steady + deviations * variance.sqrt()) / signal.abs()
        allowance = allowance.nan_to_num(math.inf, math.inf)
        found[name] = Trend(direction, whole.weights[:, :, index], signal, allowance)
    return found


def spread(exact: ExactPiece, rounding: Rounding) -> Spread:
    """For some queries of one sequence. Inside, heads come first, and keys or lanes last."""
    out, lse = exact.result.out.transpose(0, 1), exact.result.lse.T[..., None]
    v, row, u = exact.v.transpose(0, 1), row_errors(exact, rounding), rounding.precision.result.unit
    p = (exact.logits - lse).exp_().masked_fill_(~exact.visible, 0)
    noise = _logit_noise(exact, rounding, p, row.shifting)

    # The trials see what independent roundings leave out: ties, and a q that all keys share.
    errors, lse_errors = map(torch.stack, zip(*_trials(exact, rounding, p, noise), strict=True))
    variance, lse_variance = _independent(p, v, out, noise, rounding.value_unit)
    variance = variance.maximum(errors.square().mean(0))
    lse_variance = lse_variance.maximum(lse_errors.square().mean(0))
    stored, swing = _partial_sums(p, v)
    summed = row.summing * rounding.precision.sums.unit * grouped_matmul(p, v.abs()).square()
    of_sums = u**2 * stored + summed
    variance += of_sums / 3
    errors += torch.stack(list(_roundings(out, u, "sums"))) * (of_sums + (u * out) ** 2).sqrt()

    # What need not average out is taken at its worst.
    pull = p * noise.slope * exact.products
    lse_slope = pull.sum(-1, keepdim=True)
    slope = grouped_matmul(pull, v) - lse_slope * out
    mass, scale = _common_errors(exact, rounding, row, p)
    gain = u + rounding.value_unit + mass
    flushed = grouped_matmul(p * (p <= 2 * rounding.precision.weights.tiny), v.abs())
    rest = row.summing * swing + flushed + row.underflow
    allowed = gain * out.abs() + scale * slope.abs() + rest + DEVIATIONS * variance.sqrt()
    lse_allowed = mass + scale * lse_slope.abs() + DEVIATIONS * lse_variance.sqrt()

    def tally(weights: Tensor, direction: Tensor) -> Tensor:
        steady = gain * _dot(weights, out).abs() + scale * _dot(weights, slope).abs()
        steady += _dot(weights.abs(), rest)
        own = _dot(weights.square(), variance + (u * out) ** 2 / 3)
        return torch.cat([_dot(weights, direction), steady, own, *_dot(weights, errors)], -1)

    weights = [_weights(out, slope, allowed), _weights(slope, out, allowed)]
    sums = torch.stack(list(map(tally, weights, (out, slope))), 2)
    usable = sums.isfinite().all(-1, keepdim=True)
    pooled = (each.where(usable, 0) for each in (torch.stack(weights, 2), sums))
    return Spread(*(x.transpose(0, 1) for x in (allowed, lse_allowed[..., 0], slope, *pooled)))


def _common_errors(
    exact: ExactPiece, rounding: Rounding, row: RowErrors, p: Tensor
) -> tuple[Tensor, float]:
    """The worst relative errors of a row's denominator, and of its scale."""
    precision = rounding.precision
    mass = precision.weights.unit + row.summing + row.shifting + row.joining.expm1()
    mass = mass + p.clamp(max=precision.weights.tiny).sum(-1, keepdim=True)
    if exact.sinks is not None:
        sinks, lse = exact.sinks[:, None, None], exact.result.lse.T[..., None]
        mass += ((sinks - lse).exp() * (_logit_unit(rounding) * sinks.abs()).expm1()).nan_to_num(0)
    scale = precision.operands.unit + rounding.value_unit + 4 * precision.sums.unit
    return mass, scale + TANH * (exact.softcap is not None)


def _independent(
    p: Tensor, v: Tensor, out: Tensor, noise: _Noise, u_value: float
) -> tuple[Tensor, Tensor]:
    """The variances of the output and of the LSE, if no two roundings are related."""
    reach = DEVIATIONS / math.sqrt(3) * noise.own.hypot(noise.operands)
    squares = (p * reach.clamp_(max=300).expm1_() / DEVIATIONS).square_()  # exp is not straight
    total = squares.sum(-1, keepdim=True)
    variance = grouped_matmul(squares, v.square()) - 2 * out * grouped_matmul(squares, v)
    variance = (variance + total * out.square()).clamp_(min=0)
    if u_value:
        variance += grouped_matmul(p.square(), v.square()) * u_value**2 / 3
    return variance, total


class _Noise(NamedTuple):
    """The largest error of each logit, by its source."""

    own: Tensor  # from roundings of this logit and its weight
    operands: Tensor  # from those of q and K, with the lanes' errors added as squares
    q: Tensor  # [q_heads, queries, head]: of each lane of scale q
    slope: Tensor | float  # d logit / d product
    phase: Tensor  # logits whose phases differ by much less than 1 round alike


def _logit_unit(rounding: Rounding) -> float:
    """Plain torch attention keeps its logits in the dtype, unless finer operands are declared."""
    precision = rounding.precision
    return max(min(precision.operands.unit, precision.result.unit), precision.sums.unit)


def _logit_noise(exact: ExactPiece, rounding: Rounding, p: Tensor, shifting: Tensor) -> _Noise:
    precision, cap, x = rounding.precision, exact.softcap, exact.products
    unit, u_logit, w = precision.operands.unit, _logit_unit(rounding), precision.sums.unit
    q, k = exact.scale * exact.q.abs().transpose(0, 1), exact.k.abs().permute(1, 2, 0)
    q_error = unit * q + precision.tiny
    operands = (1 + rounding.converts_cache) * grouped_matmul(q_error.square(), k.square())
    own = (q.shape[-1] + 8) * (w * grouped_matmul(q, k)).square_()
    slope: Tensor | float = 1.0
    if cap is None:
        own += 2 * (u_logit * x).square_()  # the product, and the scaled product
    else:
        least = (x.abs() - DEVIATIONS * ((operands + own) / 3).sqrt()).clamp_(min=0)
        slope, x = 1 - torch.tanh(least / cap).square_(), cap * torch.tanh(x / cap)
        own = own * slope**2 + (5 * u_logit**2 + TANH**2) * x.square() + (8 * w * cap) ** 2
    if isinstance(exact.reach, Tensor):  # ALiBi's bias, and the sum with it
        own += u_logit**2 * ((exact.logits - x).square_() + exact.logits.square())
    weights = (precision.weights.tiny / p).clamp_(precision.weights.unit, 1)
    own += weights.square_() + shifting.square()
    phase = torch.asinh(x * (u_logit / precision.weights.unit)) / (2 * u_logit)
    return _Noise(own.sqrt_(), operands.sqrt_() * slope, q_error, slope, phase)


def _trials(
    exact: ExactPiece, rounding: Rounding, p: Tensor, noise: _Noise
) -> Iterator[tuple[Tensor, Tensor]]:
    """The errors of the output and of the LSE in each trial. Errors need only float32."""
    unit, u_value = rounding.precision.operands.unit, rounding.value_unit
    q, k, v = exact.q.transpose(0, 1), exact.k.permute(1, 2, 0), exact.v.transpose(0, 1)
    of_q, of_logits = _roundings(q, unit, "q"), _sawtooth(noise.phase, "logits")
    of_k, of_v = _roundings(k, unit, "k"), _roundings(v, unit, "v")
    q_error, own = (noise.q * q.sign()).float(), noise.own.float()
    q, k, v, p = (exact.scale * q).float(), k.float(), v.float(), p.float()
    out, slope = exact.result.out.transpose(0, 1), torch.as_tensor(noise.slope).to(p)
    for _ in range(TRIALS):
        moved = grouped_matmul(next(of_q) * q_error, k)
        if u_value:
            moved += grouped_matmul(u_value * q, next(of_k).mul_(k))
        if exact.softcap is not None:
            moved *= slope
        moved.addcmul_(next(of_logits), own).clamp_(-8, 8).expm1_().mul_(p)
        mass, total = moved.sum(-1, keepdim=True).double(), grouped_matmul(moved, v).double()
        if u_value:
            total += u_value * grouped_matmul(p, next(of_v).mul_(v))
        yield (total - mass * out) / (1 + mass), mass.log1p()


def _roundings(x: Tensor, unit: float, name: str) -> Iterator[Tensor]:
    """For each trial, the relative errors of rounding x, as shares of the unit."""
    yield from _sawtooth(x.abs().log_().nan_to_num_(0, 0, 0) / (2 * unit), name)


def _sawtooth(phase: Tensor, name: str) -> Iterator[Tensor]:
    """Errors in [-1, 1] on a grid whose step and origin differ from trial to trial."""
    phase, rng = phase.remainder(1021).float(), Random(name)
    for _ in range(TRIALS):
        yield (phase * rng.uniform(1, 2)).add_(rng.random()).frac_().mul_(2).sub_(1)


def _partial_sums(p: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Over splits of the keys: the largest sum of squares, and about the largest running sum."""
    (q_heads, queries, keys), (kv_heads, _, lanes) = p.shape, v.shape
    p = torch.nn.functional.pad(p, (0, -keys % _SPLIT)).view(
        kv_heads, -1, -(-keys // _SPLIT), _SPLIT
    )
    v = torch.nn.functional.pad(v, (0, 0, 0, -keys % _SPLIT)).reshape(kv_heads, -1, _SPLIT, lanes)
    parts = p.transpose(1, 2) @ v  # [kv_heads, splits, rows, lanes]
    squares, swing = parts.square().sum(1), parts.abs().sum(1)
    while (count := parts.shape[1]) > 1:
        parts = torch.nn.functional.pad(parts, (0, 0, 0, 0, 0, -count % 4))
        parts = parts.unflatten(1, (-1, 4)).sum(2)
        squares = squares.maximum(parts.square().sum(1))
        swing = parts.abs().sum(1) if count > _SPLIT else swing
    return squares.view(q_heads, queries, lanes), swing.view(q_heads, queries, lanes)


def _weights(direction: Tensor, other: Tensor, allowed: Tensor) -> Tensor:
    """Weights that measure a row's error along `direction`, and are blind to one along `other`."""
    direction, other = direction / allowed, other / allowed
    shared = (_dot(direction, other) / _dot(other, other)).nan_to_num(0, 0, 0)
    return (direction - shared * other) / allowed


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _pooled(x: Tensor) -> Tensor:
    """[queries, q_heads, ...] summed for each head, and then for all."""
    heads = x.sum(0)
    return torch.cat([heads, heads.sum(0, keepdim=True)])
