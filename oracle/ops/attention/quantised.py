"""What a scale for each token, a zero point and a rotation add to attention's bound.

docs/ops/quantised.md has the derivations.
"""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.paged.formats.by_token import ByToken
from oracle.ops.attention.bound import ExactPiece, Rounding, bound, row_errors
from oracle.ops.attention.case import AttentionCase
from oracle.reference.dense import Attended
from oracle.reference.four_bits import hadamard_block, rotate


def largest_folded_code(case: AttentionCase) -> float:
    """The largest code of V, if a kernel may fold V's scales into the weights. Otherwise 0."""
    stored = case.formats[1]
    return stored.code.top if isinstance(stored, ByToken) else 0.0


def bound_in(case: AttentionCase, exact: ExactPiece, rounding: Rounding) -> Attended:
    """The bound for the case's format."""
    if case.cache_dtype != "int4":
        return bound(exact, rounding)
    if not case.signs:
        return _with_zero_points(exact, rounding, exact.v, 1)
    # A kernel may rotate q and rotate the output back, or else rotate the cache back.
    signs, size = exact.q.new_tensor(case.signs), hadamard_block(case.head_size)
    q, k, v = (_rotated(x, signs) for x in (exact.q, exact.k, exact.v))
    k[..., : len(signs)] /= size
    again = rounding._replace(scales_q=rounding.scales_q + 1)
    out, lse = _with_zero_points(exact._replace(q=q, k=k), again, v, size)
    # Each lane of the output is a signed mean of the rotated one's, over its block.
    means = v.abs().unflatten(-1, (-1, size)).mean(-1).amax(0).repeat_interleave(size, -1)
    result, w = rounding.precision.result, rounding.precision.sums.unit
    share = rounding.value_unit + 2 * result.unit + row_errors(exact, rounding).summing + size * w
    out += 1.125 * share[..., None] * _by_query_head(means, exact) + result.tiny
    plain = bound(exact, rounding)
    return Attended(torch.fmax(out, plain.out), torch.fmax(lse, plain.lse))


def _with_zero_points(exact: ExactPiece, rounding: Rounding, v: Tensor, size: int) -> Attended:
    """A kernel may sum over the codes, and take the zero points off afterwards.

    `v` is as it is stored. What all lanes of a block have in common rotates back into its first.
    """
    precision, head = rounding.precision, exact.q.shape[-1]
    k_zero, v_zero = (_by_query_head(-x.amin((0, 2)).clamp(max=0), exact) for x in (exact.k, v))
    # `bound` gives each logit an error of 4 w reach.
    reach = (head + 8) / 2 * exact.scale * (exact.q.abs().sum(-1) * k_zero).T[..., None]
    out, lse = bound(exact._replace(reach=exact.reach + reach), rounding)
    first = torch.arange(v.shape[-1], device=v.device) % size == 0
    share = 2 * row_errors(exact, rounding).summing[..., None] + precision.weights.unit * first
    flushed = 2 * rounding.folded_code * precision.weights.tiny * exact.visible.sum(-1)
    return Attended(out + 1.125 * share * v_zero[:, None] + flushed[:, None, None], lse)


def _rotated(x: Tensor, signs: Tensor) -> Tensor:
    """An explanation gives q and K a further lane, which is left as it is."""
    return torch.cat([rotate(x[..., : len(signs)], signs), x[..., len(signs) :]], -1)


def _by_query_head(x: Tensor, exact: ExactPiece) -> Tensor:
    return x.repeat_interleave(exact.q.shape[1] // len(x), 0)
