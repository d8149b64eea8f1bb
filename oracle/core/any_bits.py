"""Values for the ops that only move them."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.formats import bits
from oracle.core.paged.pool import garbage
from oracle.core.stream import Stream


def any_bits(stream: Stream, dtype: torch.dtype, *shape: int, rest: Tensor | None = None) -> Tensor:
    """Random bits, which only a true copy keeps. `rest`, or -0, stands for those not finite."""
    words = torch.from_numpy(stream.words(f"<i{dtype.itemsize}", *shape).copy())
    if dtype.is_floating_point:
        rest = torch.tensor(-0.0).to(dtype) if rest is None else rest
        top = int(bits(garbage("inf", dtype)))  # the bits that no finite number has all of
        words.masked_fill_(words & top == top, int(bits(rest)))
    return words.view(dtype)
