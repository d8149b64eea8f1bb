"""A float32 scale for each token and head, in a tensor beside the cache."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.paged.formats.blocks import EXACT_BITS, FLOAT32, SLACK, BlockScaled, peaks
from oracle.core.paged.formats.elements import Between, truncated
from oracle.core.paged.formats.plain import ScaleCache
from oracle.reference.layouts import Layout

TOKEN_SCALES = ("k_scale_cache", "v_scale_cache")
LEAST_SCALE = 1e-6
_LAYOUT = Layout(
    lambda pages, page_size, kv_heads, *_: [(pages, page_size, kv_heads)] * 2,
    lambda _, k, v: (k[..., None], v[..., None]),
)


@dataclass(frozen=True, kw_only=True)
class ByToken(BlockScaled):
    bits: int = EXACT_BITS  # of the scales that `encode` chooses

    def scale_cache(self, layout: Layout) -> ScaleCache:
        return ScaleCache(TOKEN_SCALES, torch.float32, _LAYOUT)

    def scales_for(self, blocks: Tensor) -> Tensor:
        return truncated(self._exact(blocks), self.bits)

    def rounded(self, x: Tensor) -> Tensor:
        if self.bits == 1:
            # A write would give a scale of more bits to a tiny row, and to one with int8's -128.
            x = x * (peaks(x) >= 2 * LEAST_SCALE * self.code.top)[..., None]
            most = self.steps(x) * self.code.top
            x = x.clamp(-most, most)
        return super().rounded(x)

    def allowed_scales(self, blocks: Tensor) -> Between:
        exact, rule = self._exact(blocks), f"max(max |x| / {self.code.top:g}, 1e-6)"
        return Between(exact * (1 - SLACK), exact * (1 + SLACK), FLOAT32, rule)

    def _exact(self, blocks: Tensor) -> Tensor:
        return (peaks(blocks) / self.code.top).clamp(min=LEAST_SCALE)
