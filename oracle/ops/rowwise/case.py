"""The recipe of a batch of rows, and values to fill them with."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, Case, require, require_range
from oracle.core.formats import bits, torch_dtype
from oracle.core.paged.pool import garbage
from oracle.core.stream import Stream
from oracle.declare import MAX_HEAD_SIZE, MAX_HEADS, choose
from oracle.spec import probes
from oracle.spec.probes import within_half


@dataclass(frozen=True, kw_only=True)
class RowCase(Case):
    """Each row comes from a probe of the norm, times a power of two from `exponents`."""

    tokens: int
    head_size: int
    probe: str = "normal"
    exponents: tuple[int, int] = (0, 0)

    def validate(self) -> None:
        super().validate()
        choose("probe", self.probe, probes.PROBES)
        require_range("head_size", self.head_size, 1, 16 * MAX_HEAD_SIZE)
        require_range("the number of elements", self.tokens * self.head_size, 0, MAX_ELEMENTS)
        low, high = self.exponents
        require(-149 <= low <= high <= 60, "exponents must rise, from -149 to at most 60")

    def values(self, name: str, *heads: int) -> Tensor:
        """[tokens, *heads, head_size]."""
        exponents = within_half(self.exponents) if self.dtype == "float16" else self.exponents
        shape = (self.tokens, *heads, self.head_size)
        stream = Stream(self.seed, name)
        return probes.rows(stream, self.probe, exponents, torch_dtype(self.dtype), *shape)


@dataclass(frozen=True, kw_only=True)
class HeadsCase(RowCase):
    heads: tuple[int, int]

    @property
    def q_heads(self) -> int:
        return self.heads[0]

    @property
    def kv_heads(self) -> int:
        return self.heads[1]

    def validate(self) -> None:
        super().validate()
        for count in self.heads:
            require_range("a number of heads", count, 1, MAX_HEADS)
        elements = self.tokens * max(self.heads) * self.head_size
        require_range("the number of elements", elements, 0, MAX_ELEMENTS)


def any_bits(stream: Stream, dtype: torch.dtype, *shape: int, rest: Tensor | None = None) -> Tensor:
    """Random bits, which only a true copy keeps. `rest`, or -0, stands for those not finite."""
    words = torch.from_numpy(stream.words(f"<i{dtype.itemsize}", *shape).copy())
    if dtype.is_floating_point:
        rest = torch.tensor(-0.0).to(dtype) if rest is None else rest
        top = int(bits(garbage("inf", dtype)))  # the bits that no finite number has all of
        words.masked_fill_(words & top == top, int(bits(rest)))
    return words.view(dtype)
