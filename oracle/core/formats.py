"""Number formats, and the arithmetic that a kernel is allowed."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Format(NamedTuple):
    """Rounding x to this format errs by at most max(unit |x|, tiny), while |x| <= largest."""

    unit: float
    tiny: float
    largest: float


# The formats with float32's range may flush subnormals, and tf32 may truncate.
FORMATS = {
    "float32": Format(2.0**-24, 2.0**-126, 2.0**127),
    "tf32": Format(2.0**-10, 2.0**-126, 2.0**127),
    "bfloat16": Format(2.0**-8, 2.0**-126, 2.0**127),
    "float16": Format(2.0**-11, 2.0**-25, 65504.0),
    "float8_e4m3fn": Format(2.0**-4, 2.0**-10, 448.0),
    "float8_e5m2": Format(2.0**-3, 2.0**-17, 57344.0),
}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Precision:
    """The format of each stage of a computation, for one dtype and one `numerics` option."""

    result: Format
    operands: Format
    weights: Format
    sums: Format

    @classmethod
    def of(cls, dtype: str, numerics: Mapping[str, str]) -> Precision:
        result = FORMATS[dtype]

        def stage(name: str, default: Format) -> Format:
            # tf32 is a mode of float32 products: it says nothing of 16-bit inputs.
            if name not in numerics or (numerics[name] == "tf32" and dtype != "float32"):
                return default
            return FORMATS[numerics[name]]

        operands = stage("operands", result)
        weights = stage("weights", max(result, operands))
        return cls(result, operands, weights, stage("sums", FORMATS["float32"]))

    @property
    def rounds_inputs(self) -> bool:
        """Whether operands lose bits that the inputs had."""
        return self.operands.unit > self.result.unit

    @property
    def has_less_range(self) -> bool:
        """Whether operands hold less than the dtype does, or sums less than float32."""
        narrow_sums = self.sums.largest < FORMATS["float32"].largest
        return narrow_sums or self.operands.largest < self.result.largest

    @property
    def tiny(self) -> float:
        return max(self.result.tiny, self.operands.tiny)

    @property
    def largest(self) -> float:
        """The greatest magnitude that inputs, operands and sums can all hold."""
        return min(self.result.largest, self.operands.largest, self.sums.largest)


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest finite value."""
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest finite values of `dtype`."""
    x = x.clamp(*limits(dtype))
    return (x if dtype.is_floating_point else x.round()).to(dtype)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers: they compare bit for bit, and index in any dtype."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def fill_bytes(tensor: torch.Tensor, byte: int) -> None:
    """Set each byte of each element. The gaps of a view stay as they are."""
    bits(tensor).fill_(int.from_bytes(bytes([byte] * tensor.itemsize), signed=True))


def as_float32(x: float) -> float:
    """x as a kernel would receive it, so that passing a scalar adds no error."""
    return struct.unpack("f", struct.pack("f", x))[0]
