"""Values for a write. Saved cases depend on these bits: give a changed probe a new name."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.formats import limits, saturate, torch_dtype
from oracle.core.paged.case import PagedCase
from oracle.core.stream import Stream

Shape = tuple[int, int, int]


def positions(stream: Stream, shape: Shape, case: PagedCase, scale: float) -> Tensor:
    """Small integers that count the elements, so a misplaced one tells where it came from."""
    count = torch.arange(math.prod(shape)).reshape(shape) + int(stream.integers(251, 1))
    return saturate((count % 251 - 125) * scale, torch_dtype(case.dtype))


def normal(stream: Stream, shape: Shape, case: PagedCase, scale: float) -> Tensor:
    spread = 32 if case.cache_dtype == "int8" else 1
    return saturate(stream.normal(*shape) * (spread * scale), torch_dtype(case.dtype))


def ties(stream: Stream, shape: Shape, case: PagedCase, scale: float) -> Tensor:
    """Values on and just beside the midpoints between the cache's codes, and past its ends."""
    if not case.quantised:
        return patterns(stream, shape, case, scale)
    codes = torch.arange(256, dtype=torch.uint8).view(case.stored).float()
    codes = codes[codes.isfinite()].unique()
    top = limits(case.stored)[1]
    beyond = torch.tensor([1.01, 1.04, 1.08, 1.2, 2, 300]) * top
    points = torch.cat([(codes[1:] + codes[:-1]) / 2, beyond, -beyond])
    nudges = torch.tensor(
        [1, 1, 1 - 2.0**-7, 1 + 2.0**-7, 1 - 2.0**-10, 1 + 2.0**-10, 1 + 2.0**-18]
    )
    chosen = points[stream.integers(len(points), *shape)] * nudges[stream.integers(7, *shape)]
    return saturate(chosen * scale, torch_dtype(case.dtype))


def patterns(stream: Stream, shape: Shape, case: PagedCase, scale: float) -> Tensor:
    """Any bits but NaN's: subnormals, -0, the largest values and the infinities among them."""
    dtype = torch_dtype(case.dtype)
    values = torch.from_numpy(stream.words(f"<i{dtype.itemsize}", *shape).copy()).view(dtype)
    special = torch.tensor([0.0, -0.0, *limits(dtype), math.inf, -math.inf], dtype=dtype)
    replaced = values.isnan() | (stream.integers(32, *shape) == 0)
    values = torch.where(replaced, special[stream.integers(len(special), *shape)], values)
    if case.quantised or case.stored == dtype:
        return values
    most = min(limits(case.stored)[1], limits(dtype)[1]) / 2  # a plain cast does not saturate
    tiny = torch.finfo(torch.float32).smallest_normal
    return values.clamp(-most, most).masked_fill(values.abs() < tiny, 0)


PROBES: dict[str, Callable[[Stream, Shape, PagedCase, float], Tensor]] = {
    "positions": positions,
    "normal": normal,
    "ties": ties,
    "patterns": patterns,
}
