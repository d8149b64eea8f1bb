"""Values for any tensor. Saved cases depend on these bits: rename a changed probe."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.formats import limits, saturate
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


def ties(stream: Stream, *shape: int) -> Tensor:
    """A few values, 0 among them, each of which occurs many times."""
    values = torch.cat([stream.normal(4), torch.zeros(1)])
    return values[stream.integers(len(values), *shape)]


def positive(stream: Stream, *shape: int) -> Tensor:
    """Terms that do not cancel, and that have a root and a logarithm."""
    return stream.normal(*shape).abs() + 2.0**-6


def negative(stream: Stream, *shape: int) -> Tensor:
    """All below the 0 that a kernel may pad a tile with."""
    return -stream.uniform(*shape) - 1


def outliers(stream: Stream, *shape: int) -> Tensor:
    """One value in 32 is much larger than the others."""
    return stream.normal(*shape) * torch.where(stream.integers(32, *shape) > 0, 2.0**-6, 1)


def far_offset(stream: Stream, *shape: int) -> Tensor:
    """A spread that is 2^-4 to 2^-11 of the mean, which a difference of squares loses."""
    spread = 1 / (16 << stream.integers(8, *shape[:-1], 1))
    return stream.normal(*shape) * spread + 3 * stream.signs(*shape[:-1], 1)


def ramp(stream: Stream, *shape: int) -> Tensor:
    """Rows that rise or fall, so that each tile has another maximum."""
    steps = torch.arange(shape[-1]) / shape[-1]
    return 4 * (2 * steps - 1) * stream.signs(*shape[:-1], 1) + stream.normal(*shape) / 16


PROBES: dict[str, Callable[..., Tensor]] = {
    each.__name__: each
    for each in (
        *(normal, offset, constant, spike, hollow),
        *(ties, positive, negative, outliers, far_offset, ramp),
    )
}
HALF_EXPONENT = 13  # float16 holds a probe's rows up to this size, turned by any angle


def rows(
    stream: Stream, probe: str, exponents: tuple[int, int], dtype: torch.dtype, *shape: int
) -> Tensor:
    """A probe's rows, each scaled by its own power of two from the range of `exponents`."""
    low, high = exponents
    sizes = torch.tensor([2.0**exponent for exponent in range(low, high + 1)], dtype=torch.float64)
    size = sizes[stream.integers(len(sizes), *shape[:-1], 1)].float()
    return saturate(PROBES[probe](stream, *shape) * size, dtype)


def within_half(exponents: tuple[int, int]) -> tuple[int, int]:
    return min(exponents[0], HALF_EXPONENT), min(exponents[1], HALF_EXPONENT)


def indices(stream: Stream, limit: int, *shape: int) -> Tensor:
    """Anywhere below `limit`, crowded on a few values, or in order. Both ends occur."""
    count, style = math.prod(shape), int(stream.integers(4, 1))
    found = stream.integers(limit, count)
    if style == 0:
        found = found[stream.integers(min(count, 3) or 1, count)]
    found[stream.permutation(count)[:2]] = torch.tensor([limit - 1, 0])[:count]
    return (found.sort().values if style == 1 else found).view(shape)


def whole_numbers(stream: Stream, dtype: torch.dtype, *shape: int) -> Tensor:
    """Any value of an 8-bit type. A wider one holds counts or positions, of up to 2^17."""
    least, most = map(int, limits(dtype))
    if dtype.itemsize == 1:
        return stream.integers(most - least + 1, *shape) + least
    return stream.integers(min(2 << int(stream.integers(17, 1)), most), *shape)


def flags(stream: Stream, *shape: int) -> Tensor:
    """Each row has its own share of true values, from none to all."""
    shares = torch.tensor([0, 0.05, 0.5, 0.5, 0.5, 0.5, 0.95, 1])
    return stream.uniform(*shape) < shares[stream.integers(len(shares), *shape[:-1], 1)]


def weight(stream: Stream, dtype: torch.dtype, width: int) -> Tensor:
    """Distinct weights of either sign, a few of them 0. None is near -1, where 1 + w cancels."""
    values = stream.normal(width) * 1.5
    values = torch.where((values + 1).abs() < 0.125, -values, values)
    return (values * (stream.integers(32, width) > 0)).to(dtype)
