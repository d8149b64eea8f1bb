"""int4: a scale and a zero point for each token and head, perhaps after a Hadamard rotation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oracle.core.expectations import AllOf, Expectations
from oracle.core.formats import FORMATS
from oracle.core.paged.formats.blocks import FLOAT32, SCALES, SLACK, Codes
from oracle.core.paged.formats.by_token import LEAST_SCALE, ByToken
from oracle.core.paged.formats.elements import Between, Element, truncated
from oracle.declare import dtype_name
from oracle.reference import four_bits
from oracle.reference.four_bits import join_zero_point, split_zero_point

_NIBBLE = Element(
    15,
    # Ties go down: only then do a row's least and greatest values always get 0 and 15.
    lambda x: four_bits.pack_nibbles((x - 0.5).ceil().clamp(0, 15)),
    lambda raw: four_bits.unpack_nibbles(raw).float(),
)
_ZERO_POINT = FLOAT32._replace(unpack=lambda scales: split_zero_point(scales)[1])
_SLACK = SLACK + 32 * FORMATS["float32"].unit  # a scale loses its 4 lowest bits


@dataclass(frozen=True, kw_only=True)
class Int4(ByToken):
    """(code - zero point) x scale is the value or, with `signs`, its rotation."""

    dtype: torch.dtype = torch.uint8
    bits: int = 12  # a sum of 256 codes has the other 12
    signs: tuple[int, ...] | None = None

    @property
    def code(self) -> Element:
        return _NIBBLE

    def holds(self, lanes: int) -> bool:
        return lanes % 2 == 0

    def width(self, lanes: int) -> int:
        return lanes // 2

    def rotated(self, x: Tensor) -> Tensor:
        return four_bits.rotate(x, torch.tensor(self.signs)) if self.signs else x.double()

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        return super().encode(self.rotated(values))

    def constant(self, value: Tensor, kv_heads: int, lanes: int) -> Sequence[Tensor]:
        return super().encode(value.expand(1, kv_heads, lanes))  # a rotation would enlarge it

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        values = four_bits.from_int4(parts[0], parts[1][..., 0])
        return four_bits.unrotate(values, torch.tensor(self.signs)) if self.signs else values

    def steps(self, values: Tensor) -> Tensor:
        return super().steps(self.rotated(values))

    def exact_blocks(self, given: Tensor) -> Tensor:
        return self.blocks(self.rotated(given))

    def quotients(self, blocks: Tensor, scales: Tensor) -> Tensor:
        scale, zero = split_zero_point(scales.float())
        return blocks / scale[..., None] + zero[..., None]

    def scales_for(self, blocks: Tensor) -> Tensor:
        below, above = _reach(blocks, blocks)
        scale = truncated(_scale(below, above), self.bits)
        return join_zero_point(scale, (below / scale + 0.5).floor().clamp(max=15))

    def expectations(self, name: str, given: Tensor) -> Expectations:
        blocks = self.exact_blocks(given)
        slack = self._rotation_error(given, blocks)
        least, most = _reach(blocks + slack, blocks - slack), _reach(blocks - slack, blocks + slack)
        low, high = _scale(*least) * (1 - _SLACK), _scale(*most) * (1 + _SLACK)
        first, last = (x.round().clamp(max=15) for x in (least[0] / high, most[0] / low))
        scales = Between(low, high, FLOAT32, "max((max - min) / 15, 1e-6) of a range that holds 0")
        zero_points = Between(first, last, _ZERO_POINT, "the zero point round(-min / scale)")
        joined = replace(scales, low=join_zero_point(low, first), high=join_zero_point(high, last))
        # The zero point is added in float32, perhaps under the scale that still has all its bits.
        codes = Codes(self, blocks, joined, slack + 15 * _SLACK * high[..., None])
        return {name + SCALES: AllOf(scales, zero_points), name: codes}

    def _rotation_error(self, given: Tensor, blocks: Tensor) -> Tensor:
        """Its sums are float32, in any order, and its result may be rounded to the dtype."""
        if not self.signs:
            return torch.zeros(())
        size, result = four_bits.hadamard_block(len(self.signs)), FORMATS[dtype_name(given.dtype)]
        sums = given.double().abs().unflatten(-1, (-1, size)).sum(-1).repeat_interleave(size, -1)
        summing = size * FORMATS["float32"].unit * self.blocks(sums)
        return summing + result.unit * (blocks.abs() + summing) + result.tiny


def _reach(for_min: Tensor, for_max: Tensor) -> tuple[Tensor, Tensor]:
    """How far each row reaches below 0, and above."""
    return (-for_min.amin(-1)).clamp(min=0), for_max.amax(-1).clamp(min=0)


def _scale(below: Tensor, above: Tensor) -> Tensor:
    return ((below + above) / 15).clamp(min=LEAST_SCALE)
