"""Select the k largest scores of each row, by a radix select."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    DTYPES,
    ROW_PROMISES,
    chip_of,
    require_shapes,
    unspecialised_jit,
)


@kernel("top_k", dtypes=DTYPES, ties="first", promises=ROW_PROMISES)
def top_k(
    scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None = None, *, out: Tensor
) -> None:
    """Fill each row of `out` with its picks, in the order of their indices, and then -1."""
    rows = len(scores)
    require_shapes(
        scores=(scores, (-1, -1)),
        lengths=(lengths, (rows,)),
        row_starts=(row_starts, (rows,)),
        out=(out, (rows, k)),
    )
    words = scores.view(torch.int32 if scores.itemsize == 4 else torch.int16)
    select[(rows,)](
        words, words.stride(0), lengths, row_starts, out, out.stride(0), k,
        BITS=8 * scores.itemsize, TILE=chip_of(scores.device).tile_elements, num_warps=8,
    )  # fmt: skip


@unspecialised_jit
def select(
    words: tl.tensor, row_stride: tl.int64, lengths: tl.tensor, row_starts: tl.tensor,
    out: tl.tensor, out_stride: tl.int64, k: tl.int32, BITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a row. It keeps no list of candidates, so no crowd can overflow one."""
    row, lane = tl.program_id(0), tl.arange(0, TILE)
    words += row * row_stride
    out += row * out_stride
    if row_starts is not None:
        words += tl.load(row_starts + row)
    length = tl.load(lengths + row)
    if length <= k:
        for first in range(0, k, TILE):
            index = first + lane
            tl.store(out + index, tl.where(index < length, index, -1), index < k)
    else:
        least, ties = threshold(words, length, k, BITS, TILE)
        for first in range(0, length, TILE):
            index = first + lane
            live = index < length
            key = load_keys(words + index, live, BITS)
            tied = (live & (key == least)).to(tl.int32)
            taken = (live & (key > least)) | ((tied > 0) & (tl.cumsum(tied) <= ties))
            counts = taken.to(tl.int32)
            tl.store(out + tl.cumsum(counts) - 1, index, taken)
            out += tl.sum(counts)
            ties -= tl.sum(tied)


@triton.jit
def threshold(
    words: tl.tensor, length: tl.tensor, k: tl.tensor, BITS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The k-th largest key, found a byte at a time, and how many of its equals are taken."""
    prefix, wanted = tl.zeros((), tl.int64), k
    for shift in tl.static_range(BITS - 8, -1, -8):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, length, TILE):
            index = first + tl.arange(0, TILE)
            live = index < length
            key = load_keys(words + index, live, BITS) >> shift
            counts += tl.histogram((key & 255).to(tl.int32), 256, live & (key >> 8 == prefix))
        enough = tl.cumsum(counts, reverse=True) >= wanted  # with this byte or a larger one
        prefix = prefix * 256 + tl.sum(enough.to(tl.int32)) - 1
        wanted -= tl.sum(tl.where(enough, 0, counts))
    return prefix, wanted


@triton.jit
def load_keys(pointers: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Integers from 0 on, in the order of the floats with these bits. Both zeros get the same."""
    word, middle = tl.load(pointers, live, other=0).to(tl.int64), 1 << (BITS - 1)
    return tl.where(word < 0, -word, word + middle)
