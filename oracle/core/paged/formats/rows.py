"""DeepSeek's latent rows: e4m3 codes, their scales and unscaled rotary lanes, in one tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.expectations import Expectations
from oracle.core.paged.formats.blocks import EXACT_BITS, FLOAT32, SCALES, SLACK, BlockScaled, peaks
from oracle.core.paged.formats.elements import Between, Element, element_of, truncated
from oracle.core.paged.formats.plain import CacheFormat
from oracle.core.stream import Stream
from oracle.reference.layouts import Layout

VALUE_LANES = 512
# The bytes are K's. V has no part of its own.
ROW_LAYOUT = Layout(
    lambda pages, page_size, _, width, *rest: [(pages, page_size, width)],
    lambda _, cache: (cache[:, :, None], cache[:, :, None, :0]),
)
SPARE = "_spare"  # a part that may hold anything
_ROTARY = "_rotary"
_E4M3, _BFLOAT16 = element_of(torch.float8_e4m3fn), element_of(torch.bfloat16)
_FLOOR = 1e-4  # engines keep a block's peak, or its scale, from falling below this


def _from_exponents(raw: Tensor) -> Tensor:
    return (raw.int() << 23).view(torch.float32).masked_fill(raw == 255, math.nan)


def _to_exponents(scales: Tensor) -> Tensor:
    return (scales.float().view(torch.int32) >> 23).to(torch.uint8)


def _power_of_two(x: Tensor) -> Tensor:
    """The least that is no smaller than x."""
    below = truncated(x, 1)
    return torch.where(below < x, 2 * below, below)


@dataclass(frozen=True, kw_only=True)
class Rows(BlockScaled):
    """A row has `coded` lanes in e4m3, their scales, and then `rotary` lanes in bfloat16."""

    dtype: torch.dtype = torch.uint8
    block: int
    coded: int
    rotary: int
    powers_of_two: bool = False  # a write rounds each scale up to one
    exponents: bool = False  # a scale is stored as one byte: 2^(byte - 127)

    @property
    def lanes(self) -> int:
        return self.coded + self.rotary

    @property
    def code(self) -> Element:
        return _E4M3

    @property
    def scale_element(self) -> Element:
        return Element(2.0**127, _to_exponents, _from_exponents) if self.exponents else FLOAT32

    @property
    def parts(self) -> Sequence[str]:
        return ("", SCALES, _ROTARY)[: 2 + bool(self.rotary)]

    @property
    def _bytes(self) -> list[int]:
        scales = self.coded // self.block * (1 if self.exponents else 4)
        return [self.coded, scales, 2 * self.rotary]

    def holds(self, lanes: int) -> bool:
        return lanes == self.lanes

    def width(self, lanes: int) -> int:
        return sum(self._bytes)

    def views(self, cache: Tensor, scales: Tensor | None) -> Sequence[Tensor]:
        return cache.split(self._bytes, -1)[: len(self.parts)]

    def exact_blocks(self, given: Tensor) -> Tensor:
        return super().exact_blocks(given[..., : self.coded])

    def scales_for(self, blocks: Tensor) -> Tensor:
        scales = peaks(blocks).clamp(min=_FLOOR) / _E4M3.top
        return _power_of_two(scales) if self.powers_of_two else truncated(scales, EXACT_BITS)

    def allowed_scales(self, blocks: Tensor) -> Between:
        exact = peaks(blocks) / _E4M3.top
        low, high = exact * (1 - SLACK), exact.clamp(min=_FLOOR) * (1 + SLACK)
        if not self.powers_of_two:
            return Between(low, high, FLOAT32, "max |x| / 448")
        rule = "max |x| / 448, rounded up to a power of two"
        return Between(_power_of_two(low), _power_of_two(high), self.scale_element, rule)

    def resized(self, x: Tensor, sizes: Stream) -> Tensor:
        return torch.cat([super().resized(x[..., : self.coded], sizes), x[..., self.coded :]], -1)

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        coded, rotary = values.split([self.coded, self.rotary], -1)
        return [*super().encode(coded), _BFLOAT16.pack(rotary)][: 2 + bool(self.rotary)]

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([super().decode(parts), *map(_BFLOAT16.unpack, parts[2:3])], -1)

    def steps(self, values: Tensor) -> Tensor:
        steps = super().steps(values[..., : self.coded])
        return torch.nn.functional.pad(steps, (0, self.rotary), value=1)

    def expectations(self, name: str, given: Tensor) -> Expectations:
        rotary = given[..., self.coded :]
        low, high = (_BFLOAT16.nearest(rotary.double() + x * rotary.abs()) for x in (-SLACK, SLACK))
        unscaled = {name + _ROTARY: Between(low, high, _BFLOAT16, "the nearest bfloat16")}
        return {**super().expectations(name, given), **(unscaled if self.rotary else {})}


@dataclass(frozen=True, kw_only=True)
class ScalesLast(Rows):
    """A page has the codes and rotary lanes of all its rows, then 8 bytes of scales for each."""

    @property
    def parts(self) -> Sequence[str]:
        return "", SCALES, _ROTARY, SPARE

    def width(self, lanes: int) -> int:
        return super().width(lanes) + 1

    def views(self, cache: Tensor, scales: Tensor | None) -> Sequence[Tensor]:
        _, page_size, _, width = cache.shape
        require(page_size == 1 or cache.stride(1) == width, "a page's bytes must be contiguous")
        regions = cache.flatten(1).split([page_size * (width - 8), page_size * 8], 1)
        rows, ends = (each.unflatten(1, (page_size, 1, -1)) for each in regions)
        return rows[..., : self.coded], ends[..., :7], rows[..., self.coded :], ends[..., 7:]

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        return [*super().encode(values), torch.zeros(*values.shape[:2], 1, dtype=torch.uint8)]


@dataclass(frozen=True, kw_only=True)
class Absent(CacheFormat):
    """The V of such rows, which is the first lanes of K."""

    dtype: torch.dtype = torch.float32

    @property
    def parts(self) -> Sequence[str]:
        return ()

    def views(self, cache: Tensor, scales: Tensor | None) -> Sequence[Tensor]:
        return []

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        return []

    def expectations(self, name: str, given: Tensor) -> Expectations:
        return {}


ROWS: dict[str, Rows] = {
    "ds_656": Rows(block=128, coded=512, rotary=64),
    "ds_656_ue8m0": Rows(block=128, coded=512, rotary=64, powers_of_two=True),
    "ds_584": ScalesLast(block=64, coded=448, rotary=64, powers_of_two=True, exponents=True),
    "ds_528": Rows(block=32, coded=512, rotary=0, powers_of_two=True, exponents=True),
}
