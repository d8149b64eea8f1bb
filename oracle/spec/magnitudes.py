"""How large a case's values are: each row is scaled by a power of two from a range."""

from __future__ import annotations

import math
from random import Random

from oracle.core.formats import Precision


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


def draw_sizes(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """The exponents of the norm's rows, but none so low that a result may be flushed to 0."""
    low, high = draw_exponents(rng, precision, eps)
    least = min(round(math.log2(precision.tiny)) + 6, 0)
    return max(low, least), max(high, least)


def narrower(exponents: tuple[int, int]) -> list[tuple[int, int]]:
    """Ordinary sizes, then each half of the range."""
    low, high = exponents
    middle = (low + high) // 2
    halves = [(middle + 1, high), (low, middle)] if low < high else []
    return [] if exponents == (0, 0) else [(0, 0), *halves]


def sizes_in_words(exponents: tuple[int, int]) -> list[str]:
    powers = " to ".join(f"2^{exponent}" for exponent in dict.fromkeys(exponents))
    return [] if exponents == (0, 0) else [f"values near {powers}"]


def moderate(exponents: tuple[int, int], precision: Precision) -> tuple[int, int]:
    """The nearest sizes whose squares and sums fit the formats of a narrow `numerics`."""
    most = 0 if precision.sums.largest < 2**16 else 4
    low, high = (min(max(exponent, -3), most) for exponent in exponents)
    return low, high
