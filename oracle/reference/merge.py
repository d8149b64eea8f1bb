"""Joining attention over disjoint sets of keys."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, has_shape
from oracle.reference.dense import Attended

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


def merge_states(
    out_a: Float[Tensor, "tokens heads head"],
    lse_a: Float[Tensor, "tokens heads"],
    out_b: Float[Tensor, "tokens heads head"],
    lse_b: Float[Tensor, "tokens heads"],
) -> Attended:
    """lse = ln(exp(lse_a) + exp(lse_b)); out = exp(lse_a - lse) out_a + exp(lse_b - lse) out_b.

    An lse of -inf, or FlashAttention 2's +inf, marks an empty side, whose output is not read.
    Two empty sides give (0, -inf).
    """
    has_shape(out_a.shape, out_b=out_b)
    has_shape(out_a.shape[:-1], lse_a=lse_a, lse_b=lse_b)
    outs, lses = torch.stack([out_a, out_b]).double(), torch.stack([lse_a, lse_b]).double()
    return _merged(outs, lses, empty=lses.isinf())


def merge_many(
    outs: Float[Tensor, "parts tokens heads head"], lses: Float[Tensor, "parts tokens heads"]
) -> Attended:
    """lse = ln sum exp(lses); out = sum exp(lses - lse) outs, over the parts that are not empty.

    An lse of -inf, +inf or NaN marks an empty part, whose output is not read. A row whose parts
    are all empty gives (0, -inf).
    """
    has_shape((None, None, None, None), outs=outs)
    has_shape(outs.shape[:-1], lses=lses)
    at_least(1, parts=len(outs))
    return _merged(outs.double(), lses.double(), empty=~lses.isfinite())


def _merged(outs: Tensor, lses: Tensor, empty: Tensor) -> Attended:
    lse = lses.masked_fill(empty, -math.inf).logsumexp(0)
    shares = (lses - lse).exp().masked_fill(empty, 0)[..., None]
    return Attended((shares * outs.masked_fill(empty[..., None], 0)).sum(0), lse)
