"""The numbers in which codes and scales are stored, and what a write is asked to store in them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.compare import EXACT, Score, mismatch
from oracle.core.expectations import Expectation, Interval, Outputs
from oracle.core.formats import limits, saturate


class Element(NamedTuple):
    """`pack` stores the nearest number, saturating. `unpack` gives float32, also from bytes."""

    top: float
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor]

    def nearest(self, x: Tensor) -> Tensor:
        return self.unpack(self.pack(x))


def element_of(dtype: torch.dtype) -> Element:
    return Element(
        limits(dtype)[1], lambda x: saturate(x, dtype), lambda raw: viewed(raw, dtype).float()
    )


def viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes in another dtype, whatever the strides."""
    if x.itemsize == dtype.itemsize:
        return x.view(dtype)
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


def truncated(x: Tensor, bits: int) -> Tensor:
    """x as float32, with only its first so many significant bits."""
    return (x.float().view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)


@dataclass(frozen=True)
class Between(Expectation):
    """Each element stands for a number from `low` to `high`. `rule` completes "expected 3, ..."."""

    low: Tensor
    high: Tensor
    element: Element
    rule: str

    def check(self, name: str, outputs: Outputs) -> Score:
        raw = outputs[name].flatten(2)
        got = self.element.unpack(raw)
        wrong = ~((got >= self.low) & (got <= self.high))
        if not wrong.any():
            return EXACT

        def wanted(at: tuple[int, ...]) -> str:
            ends = dict.fromkeys(f"{each[at] + 0:.5g}" for each in (self.low, self.high))
            return f"{' to '.join(ends)}, {self.rule}"

        violation = mismatch(name, got, got.where(~wrong, self.low.float()), None, wrong, wanted)
        violation.evidence["wrong"] = _resized(wrong, raw.shape[-1])
        raise violation

    def interval(self, dtype: torch.dtype) -> Interval:
        """A byte is asked for only if its elements have one right value, with one code."""
        if dtype != torch.uint8:
            low, high = self.low.double(), self.high.double()
            return Interval((low + high) / 2, (high - low) / 2)
        raw = viewed(self.element.pack(self.low), dtype)
        open_ = _resized((self.low != self.high) | (self.low == 0), raw.shape[-1])
        return Interval(raw.double(), torch.where(open_, math.inf, 0.0).double())


def _resized(mask: Tensor, width: int) -> Tensor:
    """A mask of elements, as one of the tensor in which they are stored."""
    if mask.shape[-1] > width:
        return mask.unflatten(-1, (width, -1)).any(-1)
    return mask.repeat_interleave(width // mask.shape[-1], -1)
