"""The recipe of one QK norm, and the tensors that it builds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random

from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, Case, require, require_range
from oracle.core.formats import Precision, torch_dtype
from oracle.core.stream import Stream
from oracle.declare import MAX_HEAD_SIZE, MAX_HEADS, choose
from oracle.ops.qk_norm import probes


@dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    """Each row's size is a power of two from the range of `exponents`."""

    heads: tuple[int, int]
    head_size: int
    tokens: int
    eps: float = 1e-6
    k_eps: float | None = None
    probe: str = "normal"
    exponents: tuple[int, int] = (0, 0)

    @property
    def q_heads(self) -> int:
        return self.heads[0]

    @property
    def kv_heads(self) -> int:
        return self.heads[1]

    def validate(self) -> None:
        super().validate()
        choose("probe", self.probe, probes.PROBES)
        for count in self.heads:
            require_range("a number of heads", count, 1, MAX_HEADS)
        require_range("head_size", self.head_size, 1, 16 * MAX_HEAD_SIZE)
        elements = self.tokens * sum(self.heads) * self.head_size
        require_range("the size of q and k", elements, 0, MAX_ELEMENTS)
        require_range("eps", self.eps, 0, 1e6)
        require_range("k_eps", self.k_eps or 0, 0, 1e6)
        low, high = self.exponents
        require(-149 <= low <= high <= 60, "exponents must rise, from -149 to at most 60")


@dataclass(frozen=True)
class Norm:
    case: NormCase
    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor


def build(case: NormCase) -> Norm:
    dtype, width = torch_dtype(case.dtype), case.head_size
    q, k = (
        probes.rows(
            Stream(case.seed, name), case.probe, case.exponents, dtype, case.tokens, n, width
        )
        for name, n in zip("qk", case.heads, strict=True)
    )
    stream = Stream(case.seed, "weights")
    return Norm(
        case, q, k, probes.weight(stream, dtype, width), probes.weight(stream, dtype, width)
    )


def draw_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """Ordinary sizes, sizes at which eps matters, or the ends of what the arithmetic can hold."""
    # The sum of up to 2^16 squares of 4.5 x 2^high must fit, and so must one such value.
    high = min(
        int(math.log2(precision.largest)) - 2, (int(math.log2(precision.sums.largest)) - 21) // 2
    )
    high = max(high, 0)
    low = round(math.log2(precision.tiny)) - (1 if precision.tiny > 2**-100 else 8)
    if eps < 2.0**-100 or precision.rounds_inputs or precision.sums.tiny > 2**-100:
        low = -3  # nothing would hide a square that underflows
    root = max(round(math.log2(eps or 1) / 2), low)
    ranges = [(0, 0), (-3, 5), (root - 2, root + 2), (root - 2, root + 2), (low, high), (7, 13)]
    first, last = rng.choice([*ranges, (low, low + 12), (high - 3, high)])
    return min(max(first, low), high), min(max(last, low), high)
