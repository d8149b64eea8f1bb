"""What a cache must hold after a write."""

from __future__ import annotations

from torch import Tensor

from oracle.core.compare import Score, nearest, same_bits

STORED = ("stored_key", "stored_value")  # the written slots, in the order of their tokens


def judge_stored(name: str, stored: Tensor, given: Tensor, scale: float) -> Score:
    """A copy is exact. Anything else is a nearest value to given / scale."""
    stored = stored.flatten(2)
    if stored.dtype == given.dtype:
        return same_bits(name, stored, given)
    return nearest(name, stored, given.double() / scale)
