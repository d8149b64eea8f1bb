"""Rows and weights for a norm. Saved cases depend on these bits: rename a changed probe."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.formats import saturate
from oracle.core.stream import Stream


def normal(stream: Stream, *shape: int) -> Tensor:
    return stream.normal(*shape)


def offset(stream: Stream, *shape: int) -> Tensor:
    """A mean far from 0, which a centred norm would remove."""
    return stream.normal(*shape) / 4 + 2 * stream.signs(*shape[:-1], 1)


def constant(stream: Stream, *shape: int) -> Tensor:
    """Equal squares, on which a narrow sum stalls."""
    return (1 + stream.uniform(*shape[:-1], 1)) * stream.signs(*shape)


def spike(stream: Stream, *shape: int) -> Tensor:
    """One lane, often the last, carries the row: leaving it out of the sum changes everything."""
    width = shape[-1]
    lane = stream.integers(width + width // 4 + 1, *shape[:-1], 1).clamp(max=width - 1)
    return (stream.normal(*shape) / 256).scatter_(-1, lane, 4.0)


def hollow(stream: Stream, *shape: int) -> Tensor:
    """Rows of zeros among the others."""
    return stream.normal(*shape) * (stream.integers(3, *shape[:-1], 1) > 0)


PROBES: dict[str, Callable[..., Tensor]] = {
    "normal": normal,
    "offset": offset,
    "constant": constant,
    "spike": spike,
    "hollow": hollow,
}


def rows(
    stream: Stream, probe: str, exponents: tuple[int, int], dtype: torch.dtype, *shape: int
) -> Tensor:
    """A probe's rows, each scaled by its own power of two from the range of `exponents`."""
    low, high = exponents
    sizes = torch.tensor([2.0**exponent for exponent in range(low, high + 1)], dtype=torch.float64)
    size = sizes[stream.integers(len(sizes), *shape[:-1], 1)].float()
    return saturate(PROBES[probe](stream, *shape) * size, dtype)


def weight(stream: Stream, dtype: torch.dtype, width: int) -> Tensor:
    """Distinct weights of either sign, a few of them 0. None is near -1, where 1 + w cancels."""
    values = stream.normal(width) * 1.5
    values = torch.where((values + 1).abs() < 0.125, -values, values)
    return (values * (stream.integers(32, width) > 0)).to(dtype)
