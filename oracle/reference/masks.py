"""Which keys a query sees under spans and under chunks. Positions and keys broadcast."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oracle.reference._checks import at_least, has_shape

if TYPE_CHECKING:
    from jaxtyping import Bool, Int
    from torch import Tensor


def same_span(
    position: Int[Tensor, "*#pairs"], key: Int[Tensor, "*#pairs"], spans: Int[Tensor, "n 2"]
) -> Bool[Tensor, "*pairs"]:
    """Whether one span (first, last) holds both, ends included. It is unused if first >= last."""
    has_shape((None, 2), spans=spans)
    first, last = spans.T

    def holds(x: Tensor) -> Tensor:
        return (first <= x[..., None]) & (x[..., None] <= last) & (first < last)

    return (holds(position) & holds(key)).any(-1)


def near_chunk(
    position: Int[Tensor, "*#pairs"], key: Int[Tensor, "*#pairs"], chunk_size: int, lookback: int
) -> Bool[Tensor, "*pairs"]:
    """position // chunk_size - key // chunk_size <= lookback."""
    at_least(1, chunk_size=chunk_size)
    at_least(0, lookback=lookback)
    return position // chunk_size - key // chunk_size <= lookback
