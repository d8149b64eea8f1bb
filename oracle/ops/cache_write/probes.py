"""Values for a write. Saved cases depend on these bits: give a changed probe a new name."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.formats import limits, saturate, torch_dtype
from oracle.core.paged.case import PagedCase
from oracle.core.paged.formats import CacheFormat
from oracle.core.paged.formats.blocks import BlockScaled
from oracle.core.stream import Stream
from oracle.ops.cache_write.block_probes import BLOCK_PROBES
from oracle.reference.cache import Scale

Shape = tuple[int, int, int]


def positions(stream: Stream, shape: Shape, case: PagedCase, scale: Scale) -> Tensor:
    """Small integers that count the elements, so a misplaced one tells where it came from."""
    count = torch.arange(math.prod(shape)).reshape(shape) + int(stream.integers(251, 1))
    return saturate((count % 251 - 125) * scale, torch_dtype(case.dtype))


def normal(stream: Stream, shape: Shape, case: PagedCase, scale: Scale) -> Tensor:
    spread = 32 if case.cache_dtype == "int8" else 1
    return saturate(stream.normal(*shape) * (spread * scale), torch_dtype(case.dtype))


def ties(stream: Stream, shape: Shape, case: PagedCase, scale: Scale) -> Tensor:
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


def patterns(stream: Stream, shape: Shape, case: PagedCase, scale: Scale) -> Tensor:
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


PROBES: dict[str, Callable[[Stream, Shape, PagedCase, Scale], Tensor]] = {
    "positions": positions,
    "normal": normal,
    "ties": ties,
    "patterns": patterns,
}


def paint(probe: str, stream: Stream, shape: Shape, case: PagedCase, stored: CacheFormat) -> Tensor:
    """A probe's values, for K or V in this format."""
    if not stored.parts:  # it is not written
        return torch.zeros(*shape[:2], 0, dtype=torch_dtype(case.dtype))
    if isinstance(stored, BlockScaled):
        values = BLOCK_PROBES[probe](stream, shape, stored) * stored.scale
        # A rotation adds up lanes, and its result must fit the dtype too.
        most = limits(torch_dtype(case.dtype))[1] / (2 * shape[2] if case.signs else 1)
        return saturate(values.clamp(-most, most), torch_dtype(case.dtype))
    return PROBES[probe](stream, shape, case, stored.divisor)
