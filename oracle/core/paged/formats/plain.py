"""What every format does, and the plainest: one code to a lane, and one scale for the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.expectations import Exact, Expectations, Nearest
from oracle.core.formats import saturate
from oracle.core.stream import Stream
from oracle.reference.layouts import Layout


class ScaleCache(NamedTuple):
    """The tensors that hold K's and V's scales, where those lie beside the cache."""

    names: tuple[str, str]
    dtype: torch.dtype
    layout: Layout
    block: int = 1  # the lanes that share a scale, if its layout has an axis for them


@dataclass(frozen=True, kw_only=True)
class CacheFormat:
    """The format of K or of V.

    A row is stored as one or more *parts*, such as its codes and its scales. Its *values* are what
    those stand for, but for `scale`: real = value x scale. Here the values are the codes.
    """

    dtype: torch.dtype  # of the cache's tensor
    scale: float = 1.0

    @property
    def plain(self) -> bool:
        return type(self) is CacheFormat

    @property
    def value_dtype(self) -> torch.dtype:
        """One that holds the values of `rounded` exactly."""
        return self.dtype if self.plain else torch.float32

    @property
    def divisor(self) -> float | Tensor:
        """What a write divides by before it rounds, or looks for scales."""
        return self.scale

    @property
    def holds_nan(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def parts(self) -> Sequence[str]:
        """How the name of each part ends. The codes come first."""
        return ("",)

    def holds(self, lanes: int) -> bool:
        """Whether a row can have so many lanes."""
        return True

    def width(self, lanes: int) -> int:
        """The elements of the cache's tensor in such a row."""
        return lanes

    def scale_cache(self, layout: Layout) -> ScaleCache | None:
        return None

    def views(self, cache: Tensor, scales: Tensor | None) -> Sequence[Tensor]:
        """Each part as [pages, page_size, kv_heads, ...], from such views of the tensors."""
        return [cache] if scales is None else [cache, scales]

    def resized(self, x: Tensor, sizes: Stream) -> Tensor:
        """x, [rows, kv_heads, lanes], with each block that gets its own scale shrunk at random."""
        return x

    def rounded(self, x: Tensor) -> Tensor:
        """Values near x that `encode` stores exactly."""
        return saturate(x, self.dtype)

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        return [values]

    def constant(self, value: Tensor, kv_heads: int, lanes: int) -> Sequence[Tensor]:
        """The parts of one row that is about as large as `value` throughout."""
        return self.encode(value.expand(1, kv_heads, lanes))

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        """The exact values of any parts."""
        return parts[0]

    def steps(self, values: Tensor) -> Tensor:
        """The scale that `encode` gives each of these values."""
        return torch.ones(values.shape)

    def expectations(self, name: str, given: Tensor) -> Expectations:
        """What a write of these rows must store, for each part in the order of judging."""
        if self.dtype == given.dtype:
            return {name: Exact(given)}
        return {name: Nearest(given.double() / self.divisor)}
