"""Copy pages, or any other items along a first axis, bit for bit."""

import math

import torch
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    PROMISES,
    is_aligned,
    load_rows,
    require_shapes,
    store_rows,
    unspecialised_jit,
)

PIECES = 1024  # for one program
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@kernel("copy_pages", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PROMISES)
def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """target[j] = source[i] for each pair (i, j). No target may be a source, or be named twice."""
    require_shapes(pairs=(pairs, (-1, 2)))
    copy_items(source, target, pairs)


def copy_items(source: Tensor, target: Tensor, pairs: Tensor | None = None) -> None:
    """Without `pairs`, item i goes to item i."""
    origin, goal = (f"{list(x.shape[1:])} of {x.dtype}" for x in (source, target))
    if origin != goal:
        raise UsageError(f"cannot copy items that are {origin} to items that are {goal}")
    count = len(source if pairs is None else pairs)
    if count == 0 or source.numel() == 0:
        return
    if source[0].is_contiguous() and target[0].is_contiguous():
        source, target = source.view(len(source), -1), target.view(len(target), -1)
    source, target = as_rows(source), as_rows(target)
    wide = is_aligned(source, target) and source.shape[3] * source.itemsize % 16 == 0
    word, width = (torch.int32, 4) if wide else (WORDS[source.itemsize], 1)
    source, target = source.view(word), target.view(word)
    sizes = (*source.shape[1:3], source.shape[3] // width)
    pieces = count * math.prod(sizes)
    copy[(-(-pieces // PIECES),)](
        source, *source.stride()[:3], target, *target.stride()[:3],
        pairs, 0 if pairs is None else pairs.stride(0), pieces, *sizes,
        PIECES=PIECES, WIDTH=width, ALIGNED=wide,
    )  # fmt: skip


def as_rows(x: Tensor) -> Tensor:
    """A view [items, planes, rows, columns]."""
    if x.stride(-1) != 1:
        x = x[..., None]
    while x.dim() < 4:
        x = x[:, None]
    try:
        return x.view(*x.shape[:3], -1)
    except RuntimeError:
        raise UsageError(f"axes from the fourth on must be dense; strides: {x.stride()}") from None


@unspecialised_jit
def copy(
    source: tl.tensor, source_item: tl.int64, source_plane: tl.int64, source_row: tl.int64,
    target: tl.tensor, target_item: tl.int64, target_plane: tl.int64, target_row: tl.int64,
    pairs: tl.tensor, pair_stride: tl.int64,
    pieces: tl.tensor,  # has 64 bits only if it needs them, which makes the divisions slow
    planes: tl.int32, rows: tl.int32, columns: tl.int32,
    PIECES: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies PIECES pieces of WIDTH words. No size is compiled in."""
    piece = tl.program_id(0).to(pieces.dtype) * PIECES + tl.arange(0, PIECES)
    line, column = piece // columns, (piece % columns).to(tl.int64)
    sheet, row = line // rows, line % rows
    item, plane = sheet // planes, sheet % planes
    live, origin, goal = piece < pieces, item, item
    if pairs is not None:
        origin = tl.load(pairs + item * pair_stride, live)
        goal = tl.load(pairs + item * pair_stride + 1, live)
    source += origin * source_item + plane * source_plane + row * source_row + column * WIDTH
    target += goal * target_item + plane * target_plane + row * target_row + column * WIDTH
    store_rows(target, live, load_rows(source, live, WIDTH, WIDTH, ALIGNED), WIDTH, ALIGNED)
