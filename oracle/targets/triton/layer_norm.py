"""Layer norm of rows of any width."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    DTYPES,
    ROW_PROMISES,
    chip_of,
    lanes_for,
    require_shapes,
    unspecialised_jit,
)

_MOST_LANES = 8192  # a longer row is read in pieces


@kernel("centred_norm", dtypes=DTYPES, promises=ROW_PROMISES)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, *, eps: float) -> None:
    require_shapes(x=(x, (-1, -1)))
    rows, width = x.shape
    require_shapes(weight=(weight, [width]), bias=(bias, [width]), out=(out, x.shape))
    lanes = min(lanes_for(width), _MOST_LANES)
    tile = max(1, chip_of(x.device).tile_elements // lanes)
    standardise_rows[(triton.cdiv(rows, tile),)](
        x, x.stride(0), out, out.stride(0), weight, bias, float(eps), rows, width,
        TILE=tile, LANES=lanes,
    )  # fmt: skip


@unspecialised_jit
def standardise_rows(
    x: tl.tensor, x_stride: tl.int64, out: tl.tensor, out_stride: tl.int64,
    weight: tl.tensor, bias: tl.tensor, eps: tl.float32, rows: tl.int64, width: tl.int32,
    TILE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads its `TILE` rows three times: for the mean, the variance and the result."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    x, out = x + row * x_stride + lane, out + row * out_stride + lane

    total = tl.zeros((TILE, LANES), tl.float32)
    for start in range(0, width, LANES):
        total += tl.load(x + start, (row < rows) & (start + lane < width), other=0.0)
    mean = tl.sum(total, 1, keep_dims=True) / width

    squares = tl.zeros((TILE, LANES), tl.float32)
    for start in range(0, width, LANES):
        live = (row < rows) & (start + lane < width)
        centred = tl.where(live, tl.load(x + start, live) - mean, 0.0)
        squares += centred * centred
    inverse_deviation = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)

    for start in range(0, width, LANES):
        in_row = start + lane < width
        y = (tl.load(x + start, (row < rows) & in_row) - mean) * inverse_deviation
        y *= tl.load(weight + start + lane, in_row)
        if bias is not None:
            y += tl.load(bias + start + lane, in_row)
        tl.store(out + start, y, (row < rows) & in_row)
