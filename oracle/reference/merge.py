"""Joining attention over disjoint sets of keys."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import has_shape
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
    empty = lses.isinf()
    lse = lses.masked_fill(empty, -math.inf).logsumexp(0)
    shares = (lses - lse).exp()[..., None] * outs
    return Attended(shares.masked_fill(empty[..., None], 0).sum(0), lse)
