"""RMS norm of rows of any width, with a residual, a gate and groups of lanes."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, choose, kernel
from oracle.targets.triton.common import (
    DTYPES,
    ROW_PROMISES,
    WEIGHT_DTYPES,
    chip_of,
    is_aligned,
    lanes_for,
    require_shapes,
    unspecialised_jit,
)

_MOST_LANES = 8192  # a longer group is read in pieces, twice


@kernel("rms_norm", dtypes=DTYPES, weight_dtypes=WEIGHT_DTYPES, promises=ROW_PROMISES)
def rms_norm(
    x: Tensor, weight: Tensor, out: Tensor,
    *,
    eps: float, residual: Tensor | None = None, gate: Tensor | None = None,
    activation: str = "silu", gate_first: bool = False, group_size: int | None = None,
) -> None:  # fmt: skip
    """out = norm(x + residual) weight, gated, in float32. The sum replaces the residual."""
    launch(x, weight, out, eps, 0, residual, gate, activation, gate_first, group_size)


@kernel(
    "rms_norm",
    dtypes=DTYPES,
    weight_dtypes=dict.fromkeys(("weight", "residual"), WEIGHT_DTYPES),
    promises=ROW_PROMISES,
    weight_offset=1,
)
def gemma_rms_norm(
    x: Tensor, weight: Tensor, out: Tensor, *, eps: float, residual: Tensor | None = None
) -> None:
    """The same with 1 + weight, as in Gemma 3 and Qwen3.5."""
    launch(x, weight, out, eps, 1, residual)


def launch(
    x: Tensor, weight: Tensor, out: Tensor, eps: float, weight_offset: float,
    residual: Tensor | None, gate: Tensor | None = None,
    activation: str = "silu", gate_first: bool = False, group_size: int | None = None,
) -> None:  # fmt: skip
    require_shapes(x=(x, (-1, -1)))
    rows, width = x.shape
    require_shapes(weight=(weight, [width]), out=(out, x.shape))
    require_shapes(residual=(residual, x.shape), gate=(gate, x.shape))
    silu = choose("activation", activation, ("silu", "sigmoid")) == "silu"
    group = width if group_size is None else group_size
    if group < 1 or width % group:
        raise UsageError(f"group_size {group} does not divide the width {width}")
    lanes = min(lanes_for(group), _MOST_LANES)
    tile = max(1, chip_of(x.device).tile_elements // lanes)
    given = [each for each in (x, weight, out, residual, gate) if each is not None]
    normalise_groups[(triton.cdiv(rows * (width // group), tile),)](
        *_rows(x), *_rows(residual), *_rows(gate), *_rows(out), weight,
        float(eps), float(weight_offset), rows, width // group,
        SILU=silu, GATE_FIRST=bool(gate_first), GROUP=group, TILE=tile, LANES=lanes,
        ALIGNED=is_aligned(*given) and group * x.itemsize % 16 == 0,
        num_warps=8 if lanes > 2048 else 4,
    )  # fmt: skip


def _rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(0)


@unspecialised_jit
def normalise_groups(
    x: tl.tensor, x_stride: tl.int64,
    residual: tl.tensor, residual_stride: tl.int64,  # it may be None, and so may the gate
    gate: tl.tensor, gate_stride: tl.int64,
    out: tl.tensor, out_stride: tl.int64,
    weight: tl.tensor, eps: tl.float32, weight_offset: tl.float32,
    rows: tl.int64, groups: tl.int64,
    SILU: tl.constexpr, GATE_FIRST: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `TILE` groups. It sums their squares, and then reads them again."""
    group = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    row, first, lane = group // groups, group % groups * GROUP, tl.arange(0, LANES)[None, :]
    x, out, weight = x + row * x_stride + first, out + row * out_stride + first, weight + first
    if residual is not None:
        residual += row * residual_stride + first
    if gate is not None:
        gate += row * gate_stride + first

    squares = tl.zeros((TILE, LANES), tl.float32)
    for start in range(0, GROUP, LANES):
        live = (row < rows) & (start + lane < GROUP)
        z = load_sum(x, residual, start + lane, live, ALIGNED)
        if gate is not None and GATE_FIRST:
            z *= load_factor(gate, start + lane, live, SILU, ALIGNED)
        squares += z * z
    inverse_rms = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / GROUP + eps)

    for start in range(0, GROUP, LANES):
        live = (row < rows) & (start + lane < GROUP)
        z = load_sum(x, residual, start + lane, live, ALIGNED)
        if residual is not None:
            tl.debug_barrier()  # in a small tile, several threads read each element
            tl.store(at(residual, start + lane, ALIGNED), z, live)
        if gate is not None:
            z *= load_factor(gate, start + lane, live, SILU, ALIGNED)
        gain = load(weight, start + lane, live, ALIGNED) + weight_offset
        tl.store(at(out, start + lane, ALIGNED), z * inverse_rms * gain, live)


@triton.jit
def at(starts: tl.tensor, lanes: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointers = starts + lanes
    if ALIGNED:
        pointers = tl.multiple_of(pointers, [1, 16])
    return pointers


@triton.jit
def load(starts: tl.tensor, lanes: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    return tl.load(at(starts, lanes, ALIGNED), live, other=0.0).to(tl.float32)


@triton.jit
def load_sum(
    x: tl.tensor, residual: tl.tensor, lanes: tl.tensor, live: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    total = load(x, lanes, live, ALIGNED)
    if residual is not None:
        total += load(residual, lanes, live, ALIGNED)
    return total


@triton.jit
def load_factor(
    gate: tl.tensor, lanes: tl.tensor, live: tl.tensor, SILU: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The gate's activation. The exponent is never positive, so nothing overflows."""
    g = load(gate, lanes, live, ALIGNED)
    small = tl.exp(-tl.abs(g))
    sigmoid = tl.where(g < 0, small, 1.0) / (1 + small)
    return g * sigmoid if SILU else sigmoid
