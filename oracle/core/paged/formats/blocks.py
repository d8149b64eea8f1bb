"""What the formats share whose scales come from the data, one for each block of lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.compare import Score
from oracle.core.expectations import Expectation, Expectations, Interval, Outputs
from oracle.core.formats import FORMATS
from oracle.core.paged.formats.elements import Between, Element, element_of
from oracle.core.paged.formats.plain import CacheFormat
from oracle.core.stream import Stream

SCALES = "_scales"
FLOAT32 = element_of(torch.float32)
# A GPU's division errs by 4 float32 roundings, and a kernel may chain a few of those.
SLACK = 16 * FORMATS["float32"].unit
EXACT_BITS = 16  # of a scale whose product with an 8-bit code is exact in float32
_PIECE = 2**20  # elements that are rounded at a time


@dataclass(frozen=True, kw_only=True)
class BlockScaled(CacheFormat, ABC):
    """value = code x the scale of its block. Scales are [rows, kv_heads, blocks]."""

    block: int | None = None  # by default the whole head

    @property
    def code(self) -> Element:
        return element_of(self.dtype)

    @property
    def scale_element(self) -> Element:
        return FLOAT32

    @property
    def holds_nan(self) -> bool:
        return True

    @property
    def parts(self) -> Sequence[str]:
        return "", SCALES

    @abstractmethod
    def scales_for(self, blocks: Tensor) -> Tensor:
        """About a write's scales, but such that the values which they give get the same again."""

    @abstractmethod
    def allowed_scales(self, blocks: Tensor) -> Between:
        """The scales that a write may store."""

    def blocks(self, x: Tensor) -> Tensor:
        size = self.block or x.shape[-1]
        return x.unflatten(-1, (x.shape[-1] // size, size))

    def exact_blocks(self, given: Tensor) -> Tensor:
        """What a write of these rows finds scales and codes for."""
        return self.blocks(given.double() / self.scale)

    def quotients(self, blocks: Tensor, scales: Tensor) -> Tensor:
        """The codes before they are rounded."""
        return blocks / scales[..., None]

    def resized(self, x: Tensor, sizes: Stream) -> Tensor:
        """The factors are drawn token by token, so sequences agree on a prefix that they share."""
        blocks = self.blocks(x)
        return (blocks * (1 - sizes.uniform(*blocks.shape[:-1], 1) * (7 / 8))).flatten(-2)

    def rounded(self, x: Tensor) -> Tensor:
        values, step = torch.empty(x.shape), _PIECE // x.shape[1:].numel() + 1
        for into, piece in zip(values.split(step), x.split(step), strict=True):
            into.copy_(self.decode(self.encode(piece)))
        return values

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        scales = self.scales_for(blocks := self.blocks(values))
        codes = self.code.pack(self.quotients(blocks, scales).flatten(-2))
        return [codes, self.scale_element.pack(scales)]

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        codes, scales = self.code.unpack(parts[0]), self.scale_element.unpack(parts[1])
        return (self.blocks(codes).double() * scales[..., None]).flatten(-2)

    def steps(self, values: Tensor) -> Tensor:
        blocks = self.blocks(values)
        return self.scales_for(blocks)[..., None].expand(blocks.shape).flatten(-2)

    def expectations(self, name: str, given: Tensor) -> Expectations:
        blocks = self.exact_blocks(given)
        scales = self.allowed_scales(blocks)
        return {name + SCALES: scales, name: Codes(self, blocks, scales)}


@dataclass(frozen=True)
class Codes(Expectation):
    """Each code is a nearest one, under the scale that was stored beside it."""

    format: BlockScaled
    blocks: Tensor
    allowed: Between  # the scales
    slack: Tensor | float = 0.0  # by which a value may be off before it is divided

    def check(self, name: str, outputs: Outputs) -> Score:
        stored = self.format.scale_element.unpack(outputs[name + SCALES])
        return self.under(stored).check(name, outputs)

    def interval(self, dtype: torch.dtype) -> Interval:
        one, other = self.under(self.allowed.low), self.under(self.allowed.high)
        low, high = one.low.minimum(other.low), one.high.maximum(other.high)
        return Between(low, high, one.element, one.rule).interval(dtype)

    def under(self, scales: Tensor) -> Between:
        """Under a scale of 0, any finite code stands for the same."""
        code, slack = self.format.code, SLACK * self.blocks.abs() + self.slack
        ends = []
        for side in (-1, 1):
            quotients = self.format.quotients(self.blocks + side * slack, scales.double())
            quotients = quotients.where(scales[..., None] != 0, side * code.top)
            ends.append(code.nearest(quotients.flatten(-2)))
        return Between(ends[0], ends[1], code, "the nearest code under the stored scale")


def peaks(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(-1)
