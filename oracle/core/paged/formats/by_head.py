"""A fixed scale for each KV head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.formats import saturate
from oracle.core.paged.formats.plain import CacheFormat


@dataclass(frozen=True, kw_only=True)
class ByHead(CacheFormat):
    """value = code x head_scales[head]."""

    head_scales: tuple[float, ...]

    @property
    def divisor(self) -> Tensor:
        return torch.tensor(self.head_scales, dtype=torch.float32)[:, None]

    def rounded(self, x: Tensor) -> Tensor:
        return self.encode(x)[0].float() * self.divisor

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        return [saturate(values / self.divisor, self.dtype)]

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].double() * self.divisor

    def steps(self, values: Tensor) -> Tensor:
        return self.divisor.expand(values.shape)
