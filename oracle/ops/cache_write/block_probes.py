"""The probes of a write that finds its own scales. All values are finite, as a scale must be.

Saved cases depend on these bits: give a changed probe a new name.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.paged.formats.blocks import BlockScaled
from oracle.core.stream import Stream

Shape = tuple[int, int, int]


def positions(stream: Stream, shape: Shape, stored: BlockScaled) -> Tensor:
    """Counted elements, in rows whose sizes count too."""
    count = torch.arange(math.prod(shape)).reshape(shape) + int(stream.integers(251, 1))
    row = torch.arange(shape[0] * shape[1]).reshape(*shape[:2], 1)
    return (count % 251 - 125) * (1 + row % 7) / 8


def normal(stream: Stream, shape: Shape, stored: BlockScaled) -> Tensor:
    """Rows of many sizes, whose blocks differ too."""
    blocks = _blocks(stream.normal(*shape), stored)
    sizes = _powers(stream, -4, 3, *shape[:2], 1, 1) * _powers(stream, -1, 1, *blocks.shape[:3], 1)
    return (blocks * sizes).flatten(2)


def ties(stream: Stream, shape: Shape, stored: BlockScaled) -> Tensor:
    """Values on and just beside the midpoints between codes, under a scale that is exact."""
    top = stored.code.top
    codes = stored.code.unpack(torch.arange(256, dtype=torch.uint8))
    codes = codes[codes.abs() <= top].unique()
    points = (codes[1:] + codes[:-1]) / 2
    nudges = torch.tensor([1, 1, 1 - 2.0**-7, 1 + 2.0**-7, 1 - 2.0**-10, 1 + 2.0**-18])
    chosen = points[stream.integers(len(points), *shape)] * nudges[stream.integers(6, *shape)]
    blocks = _blocks(chosen, stored)
    rows = (*blocks.shape[:3], 1)
    blocks.scatter_(3, stream.integers(blocks.shape[3], *rows), top)
    scales = _powers(stream, -6, 2, *rows) * (1 + stream.integers(2, *rows) / 2)
    return (blocks * scales * stream.signs(*rows)).flatten(2)


def patterns(stream: Stream, shape: Shape, stored: BlockScaled) -> Tensor:
    """Blocks of zeros, of one sign, of one value or with one outlier; tiny, ordinary and huge."""
    noise = _blocks(stream.normal(*shape), stored)
    rows, lanes = (*noise.shape[:3], 1), noise.shape[3]
    place = stream.integers(lanes + lanes // 2, *rows).clamp(max=lanes - 1)  # often the last lane
    spike = 40 * stream.signs(*rows) * (torch.arange(lanes) == place)
    kinds = [noise, 0 * noise, 3 + noise.abs(), -3 - noise.abs(), noise[..., :1], spike]
    kinds += [noise + spike, noise + spike]
    kind = stream.integers(len(kinds), *rows)
    values = sum(each * (kind == index) for index, each in enumerate(kinds))
    exponents = torch.tensor([-30, -20, -16, -13, -9, -6, 0, 0, 0, 0, 6, 10, 13, 30])
    return (values * 2.0 ** exponents[stream.integers(len(exponents), *rows)]).flatten(2)


def _blocks(x: Tensor, stored: BlockScaled) -> Tensor:
    """Unscaled lanes at the end of a row are painted as further blocks."""
    return x.unflatten(2, (-1, math.gcd(stored.block or x.shape[2], x.shape[2])))


def _powers(stream: Stream, least: int, most: int, *shape: int) -> Tensor:
    return 2.0 ** (least + stream.integers(most - least + 1, *shape))


BLOCK_PROBES: dict[str, Callable[[Stream, Shape, BlockScaled], Tensor]] = {
    "positions": positions,
    "normal": normal,
    "ties": ties,
    "patterns": patterns,
}
