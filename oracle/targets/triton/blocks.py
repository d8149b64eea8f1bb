"""Quantise blocks of lanes into a paged cache, and expand pages of them again.

Every format is a `Part`: codes, and perhaps a scale for each block of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from oracle.targets.triton.cache import stored
from oracle.targets.triton.common import (
    chip_of,
    lanes_for,
    load_rows,
    store_rows,
    unspecialised_jit,
)


class Part(NamedTuple):
    """Views [pages, page, heads, ...] of some lanes' codes, and of a scale for each block.

    `rule` says how a write finds a scale: "given", "amax", "power", "nvfp4" or "int4". A scale
    of uint8 is an exponent. `scale` multiplies all of them, and `signs` rotate the rows.
    """

    codes: Tensor
    scales: Tensor | None = None
    rule: str = "given"
    scale: float = 1.0
    signs: Tensor | None = None

    @property
    def lanes(self) -> int:
        return self.codes.shape[3] * (2 if self.rule in ("nvfp4", "int4") else 1)

    def launch(self, kernel: triton.JITFunction, rows: Tensor, index: Tensor) -> None:
        """`rows` is [tokens, heads, lanes], and `index` says where in the cache they belong."""
        blocks = 1 if self.scales is None else self.scales.shape[3]
        size, (tokens, heads, _) = self.lanes // blocks, rows.shape
        tile = max(1, chip_of(rows.device).tile_elements // lanes_for(size))
        scale_strides = (0, 0, 0) if self.scales is None else self.scales.stride()[:3]
        kernel[(triton.cdiv(tokens * heads * blocks, tile),)](
            rows, *rows.stride()[:2], index, tokens, heads, self.codes.shape[1],
            self.codes, *self.codes.stride()[:3], self.scales, *scale_strides,
            float(self.scale), self.signs,
            RULE=self.rule, BLOCKS=blocks, SIZE=size, LANES=lanes_for(size), ROWS=tile,
            STAGES=0 if self.signs is None else (size & -size).bit_length() - 1,
        )  # fmt: skip


@unspecialised_jit
def quantise(
    x: tl.tensor, x_token_stride: tl.int64, x_head_stride: tl.int64,
    slots: tl.tensor, tokens: tl.int32, heads: tl.int32, page_size: tl.int32,
    codes: tl.tensor, page_stride: tl.int64, row_stride: tl.int64, head_stride: tl.int64,
    scales: tl.tensor, s_page_stride: tl.int64, s_row_stride: tl.int64, s_head_stride: tl.int64,
    outer_scale: tl.float32, signs: tl.tensor,
    RULE: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program stores a tile of blocks. A negative slot is padding."""
    token, head, block = blocks_of(heads, BLOCKS, ROWS)
    slot = tl.load(slots + token, token < tokens, other=-1)
    live, page, row = slot >= 0, slot // page_size, slot % page_size
    x += token * x_token_stride + head * x_head_stride + block * SIZE
    values = tl.div_rn(load_rows(x, live, SIZE, LANES, False).to(tl.float32), outer_scale)
    if signs is not None:
        values = hadamard(values * signs_of(signs, SIZE, LANES), STAGES)
    scale, zero = tl.full((ROWS,), 1.0, tl.float32), tl.zeros((ROWS,), tl.float32)
    if scales is not None:
        scales += page * s_page_stride + row * s_row_stride + head * s_head_stride + block
        if RULE != "given":
            raw = choose_scale(values, RULE, codes.dtype.element_ty, scales.dtype.element_ty)
            tl.store(scales, raw, live)
        else:
            raw = tl.load(scales, live, other=1.0)
        scale, zero = open_scale(raw, RULE)
    codes += page * page_stride + row * row_stride + head * head_stride
    if RULE == "nvfp4" or RULE == "int4":
        quotients = tl.div_rn(values, scale[:, None]) + zero[:, None]
        nibbles = to_e2m1(quotients) if RULE == "nvfp4" else nearest_of_16(quotients)
        even, odd = tl.split(tl.reshape(nibbles, (ROWS, LANES // 2, 2)))
        store_rows(
            codes + block * (SIZE // 2), live, (even | odd << 4).to(tl.uint8), SIZE // 2, False
        )
    else:
        quantised = stored(values, scale[:, None], codes.dtype.element_ty)
        store_rows(codes + block * SIZE, live, quantised, SIZE, False)


@unspecialised_jit
def expand(
    x: tl.tensor, x_token_stride: tl.int64, x_head_stride: tl.int64,
    pages: tl.tensor, tokens: tl.int32, heads: tl.int32, page_size: tl.int32,
    codes: tl.tensor, page_stride: tl.int64, row_stride: tl.int64, head_stride: tl.int64,
    scales: tl.tensor, s_page_stride: tl.int64, s_row_stride: tl.int64, s_head_stride: tl.int64,
    outer_scale: tl.float32, signs: tl.tensor,
    RULE: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """x gets the values that these pages stand for, end to end."""
    token, head, block = blocks_of(heads, BLOCKS, ROWS)
    live = token < tokens
    page, row = tl.load(pages + token // page_size, live, other=0).to(tl.int64), token % page_size
    codes += page * page_stride + row * row_stride + head * head_stride
    if RULE == "nvfp4" or RULE == "int4":
        packed = load_rows(codes + block * (SIZE // 2), live, SIZE // 2, LANES // 2, False)
        nibbles = tl.interleave(packed & 15, packed >> 4)
        values = from_e2m1(nibbles) if RULE == "nvfp4" else nibbles.to(tl.float32)
    else:
        values = load_rows(codes + block * SIZE, live, SIZE, LANES, False).to(tl.float32)
    if scales is not None:
        scales += page * s_page_stride + row * s_row_stride + head * s_head_stride + block
        scale, zero = open_scale(tl.load(scales, live, other=0.0), RULE)
        values = (values - zero[:, None]) * scale[:, None]
    if signs is not None:
        values = hadamard(values, STAGES) * signs_of(signs, SIZE, LANES) / (1 << STAGES)
    x += token * x_token_stride + head * x_head_stride + block * SIZE
    store_rows(x, live, values * outer_scale, SIZE, False)


@triton.jit
def blocks_of(
    heads: tl.tensor, BLOCKS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token, the head and the block of each row of this program's tile."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return index // BLOCKS // heads, index // BLOCKS % heads, index % BLOCKS


@triton.jit
def choose_scale(
    values: tl.tensor, RULE: tl.constexpr, CODE: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    """Each row's scale, as it is stored."""
    peak = tl.max(tl.abs(values), 1)
    if RULE == "nvfp4":
        raw = tl.clamp(peak / 6, 2.0**-9, 448.0).to(SCALE)
    elif RULE == "int4":
        below, above = tl.maximum(-tl.min(values, 1), 0.0), tl.maximum(tl.max(values, 1), 0.0)
        scale = tl.maximum((below + above) / 15, 1e-6)
        joined = scale.to(tl.int32, bitcast=True) & -16 | nearest_of_16(below / scale)
        raw = joined.to(SCALE, bitcast=True)
    else:
        raw = tl.maximum(peak / (127.0 if CODE.is_int() else 448.0), 1e-6)
        if RULE == "power":
            exponent = (raw.to(tl.int32, bitcast=True) + (2**23 - 1)) >> 23
            raw = exponent.to(SCALE) if SCALE.is_int() else (exponent << 23).to(SCALE, bitcast=True)
    return raw


@triton.jit
def open_scale(raw: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point that a stored scale stands for."""
    zero = tl.zeros(raw.shape, tl.float32)
    if RULE == "int4":
        joined = raw.to(tl.int32, bitcast=True)
        scale, zero = (joined & -16).to(tl.float32, bitcast=True), (joined & 15).to(tl.float32)
    elif raw.dtype.is_int():
        scale = (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scale = raw.to(tl.float32)
    return scale, zero


@triton.jit
def nearest_of_16(x: tl.tensor) -> tl.tensor:
    return tl.clamp(libdevice.round(x), 0.0, 15.0).to(tl.int32)


@triton.jit
def to_e2m1(x: tl.tensor) -> tl.tensor:
    """The codes are 0.5 apart up to 2, then 1 apart up to 4, and the last is 6."""
    size = tl.minimum(tl.abs(x), 6.0)
    code = tl.minimum(tl.minimum(2 * size, size + 2), size / 2 + 4)
    return nearest_of_16(code) + 8 * (x < 0).to(tl.int32)


@triton.jit
def from_e2m1(nibbles: tl.tensor) -> tl.tensor:
    code = (nibbles & 7).to(tl.float32)
    size = tl.maximum(tl.maximum(code / 2, code - 2), 2 * code - 8)
    return tl.where(nibbles < 8, size, -size)


@triton.jit
def signs_of(signs: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(signs + lane, lane < SIZE, other=0.0)


@triton.jit
def hadamard(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """In each stage, lanes that differ in one bit become their sum and their difference."""
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(x, (x.numel >> (stage + 1), 2, 1 << stage))
        total = tl.sum(pairs, 1, keep_dims=True)
        difference = tl.sum(tl.where(second, -pairs, pairs), 1, keep_dims=True)
        x = tl.reshape(tl.where(second, difference, total), x.shape)
    return x
