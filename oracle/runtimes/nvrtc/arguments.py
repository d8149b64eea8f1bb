"""Python values as the bytes of a kernel's parameters."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from oracle.declare import UsageError

_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)


def as_parameter(value: object, is_float: bool, size: int) -> bytes:
    if isinstance(value, _INTEGERS) and not is_float:
        if not -(256**size) // 2 <= int(value) < 256**size:
            raise OverflowError(f"{value} does not fit in {size} bytes")
        return int(value).to_bytes(size, "little", signed=int(value) < 0)
    if isinstance(value, _INTEGERS + _FLOATS):
        if not is_float:
            raise TypeError(f"{value} is a float, and the parameter is not")
        return struct.pack("d" if size == 8 else "f", value)
    packed, _ = _as_member(value)
    if len(packed) != size:
        raise TypeError(f"it has {len(packed)} bytes, and the parameter {size}")
    return packed


def _as_member(value: object) -> tuple[bytes, int]:
    """The bytes of a value as C lays it out in a struct, and its alignment."""
    if isinstance(value, _INTEGERS):
        return int(value).to_bytes(8, "little", signed=True), 8
    if isinstance(value, _FLOATS):
        return struct.pack("f", value), 4
    if isinstance(value, tuple):
        packed, widest = b"", 1
        for member, alignment in map(_as_member, value):
            packed += bytes(-len(packed) % alignment) + member
            widest = max(widest, alignment)
        return packed + bytes(-len(packed) % widest), widest
    if value is None or isinstance(value, Tensor):
        return struct.pack("P", 0 if value is None else value.data_ptr()), 8
    raise TypeError(f"a {type(value).__name__} is no tensor, number, tuple or None")


def _tensors(arguments: Sequence[object]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, Tensor):
            yield argument


def device_of(arguments: Sequence[object]) -> int | None:
    """The GPU of the tensors, which can also reach pinned host memory. None if they have none."""
    tensors = list(_tensors(arguments))
    if not any(tensor.is_cuda for tensor in tensors):
        return None
    devices = {x.device for x in tensors if x.is_cuda or (x.numel() and not x.is_pinned())}
    if len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"the tensors are on {places}; move them to one GPU, or to pinned memory")
    return devices.pop().index
