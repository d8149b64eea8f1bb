"""What a cache must hold after a write."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.compare import Score
from oracle.core.expectations import Exact, Expectation, Nearest

STORED = ("stored_key", "stored_value")  # the written slots, in the order of their tokens


def expect_stored(given: Tensor, dtype: torch.dtype, scale: float) -> Expectation:
    """A copy is exact. Anything else is a nearest value to given / scale."""
    return Exact(given) if dtype == given.dtype else Nearest(given.double() / scale)


def judge_stored(name: str, stored: Tensor, given: Tensor, scale: float) -> Score:
    return expect_stored(given, stored.dtype, scale).check(name, {name: stored})
