"""NVFP4: e2m1 codes, an e4m3 scale for each 16 lanes, and one more scale for the cache."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.paged.formats.blocks import SLACK, BlockScaled, peaks
from oracle.core.paged.formats.elements import Between, Element, element_of, truncated
from oracle.core.paged.formats.plain import ScaleCache
from oracle.reference.four_bits import NVFP4_BLOCK, from_e2m1, to_e2m1
from oracle.reference.layouts import Layout

BLOCK_SCALES = ("k_block_scales", "v_block_scales")
NVFP4_LAYOUTS = ("nhd", "hnd", "flat", "head_major")  # K and V apart, with the lanes last
_E2M1, _E4M3 = Element(6, to_e2m1, from_e2m1), element_of(torch.float8_e4m3fn)
_LEAST = 2.0**-9  # e4m3's first step


@dataclass(frozen=True, kw_only=True)
class Nvfp4(BlockScaled):
    dtype: torch.dtype = torch.uint8
    block: int = NVFP4_BLOCK
    may_peak_at_4: bool = False  # a write may give a block's largest value the code 4, and not 6

    @property
    def code(self) -> Element:
        return _E2M1

    @property
    def scale_element(self) -> Element:
        return _E4M3

    def holds(self, lanes: int) -> bool:
        return lanes % self.block == 0

    def width(self, lanes: int) -> int:
        return lanes // 2

    def scale_cache(self, layout: Layout) -> ScaleCache:
        return ScaleCache(BLOCK_SCALES, torch.float8_e4m3fn, layout, self.block)

    def scales_for(self, blocks: Tensor) -> Tensor:
        """Rounded down, so that the largest value gets the largest code."""
        scales = truncated((peaks(blocks) / 6 * (1 + SLACK)).clamp(_LEAST, _E4M3.top), 4)
        return (scales / _LEAST).floor() * _LEAST

    def allowed_scales(self, blocks: Tensor) -> Between:
        """Where 0 is nearest, a kernel may keep clear of it."""
        peak, least_top = peaks(blocks), 4 if self.may_peak_at_4 else 6
        low = _E4M3.nearest(peak / 6 * (1 - SLACK))
        high = _E4M3.nearest(peak / least_top * (1 + SLACK)).clamp(min=_LEAST)
        tops = "6 or 4" if self.may_peak_at_4 else "6"
        return Between(low, high, _E4M3, f"the nearest to max |x| / scale / {tops}")
