"""Join results of attention, over different keys, into the result over all of them."""

import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    DTYPES,
    ROW_PROMISES,
    load_rows,
    require_shapes,
    row_sizes,
    rows_of,
    store_rows,
    tiles_of,
    unspecialised_jit,
)
from oracle.targets.triton.softmax import NOTHING, finite


@kernel("merge_states", dtypes=DTYPES, promises=ROW_PROMISES)
def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Tensor, lse: Tensor
) -> None:
    """Fill `out` and `lse`. A side whose LSE is -inf is empty, and its output is not read."""
    outs, lses = {"out_a": out_a, "out_b": out_b}, {"lse_a": lse_a, "lse_b": lse_b, "lse": lse}
    require_shapes(
        out=(out, (-1, -1, -1)),
        **{name: (x, out.shape) for name, x in outs.items()},
        **{name: (x, out.shape[:2]) for name, x in lses.items()},
    )
    sizes = row_sizes(out, out_a, out_b)
    merge_two[(tiles_of(out, sizes["ROWS"]),)](
        out_a, *out_a.stride()[:2], lse_a, lse_a.stride(0),
        out_b, *out_b.stride()[:2], lse_b, lse_b.stride(0),
        out, *out.stride()[:2], lse, lse.stride(0),
        len(out), HEADS=out.shape[1], **sizes,
    )  # fmt: skip


@unspecialised_jit
def merge_two(
    a: tl.tensor, a_token_stride: tl.int64, a_head_stride: tl.int64,
    a_lse: tl.tensor, a_lse_stride: tl.int64,
    b: tl.tensor, b_token_stride: tl.int64, b_head_stride: tl.int64,
    b_lse: tl.tensor, b_lse_stride: tl.int64,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_stride: tl.int64, tokens: tl.int32,
    HEADS: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    token, head, live = rows_of(tl.program_id(0), tokens, HEADS, ROWS)
    peak_a = tl.load(a_lse + token * a_lse_stride + head, live, other=NOTHING)
    peak_b = tl.load(b_lse + token * b_lse_stride + head, live, other=NOTHING)
    a += token * a_token_stride + head * a_head_stride
    b += token * b_token_stride + head * b_head_stride
    rows_a = load_rows(a, peak_a != NOTHING, HEAD, LANES, ALIGNED).to(tl.float32)
    rows_b = load_rows(b, peak_b != NOTHING, HEAD, LANES, ALIGNED).to(tl.float32)

    base = finite(tl.maximum(peak_a, peak_b))
    mass_a, mass_b = tl.exp(peak_a - base), tl.exp(peak_b - base)
    mass = mass_a + mass_b
    share = tl.where(mass == 0, 0.0, 1 / mass)
    rows = (mass_a * share)[:, None] * rows_a + (mass_b * share)[:, None] * rows_b
    store_rows(out + token * out_token_stride + head * out_head_stride, live, rows, HEAD, ALIGNED)
    tl.store(lse + token * lse_stride + head, base + tl.log(mass), live)


@kernel("merge_many", dtypes=DTYPES, promises=ROW_PROMISES)
def merge_many(outs: Tensor, lses: Tensor, *, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse`. A part whose LSE is not finite is empty, and its output is not read."""
    require_shapes(
        out=(out, (-1, -1, -1)),
        outs=(outs, (-1, *out.shape)),
        lses=(lses, outs.shape[:3]),
        lse=(lse, out.shape[:2]),
    )
    sizes = row_sizes(out, outs)
    merge_parts[(tiles_of(out, sizes["ROWS"]),)](
        outs, *outs.stride()[:3], lses, *lses.stride()[:2],
        out, *out.stride()[:2], lse, lse.stride(0),
        len(outs), len(out), out.shape[1], **sizes,
    )  # fmt: skip


@unspecialised_jit
def merge_parts(
    outs: tl.tensor, part_stride: tl.int64, token_stride: tl.int64, head_stride: tl.int64,
    lses: tl.tensor, lses_part_stride: tl.int64, lses_token_stride: tl.int64,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_stride: tl.int64, parts: tl.int32, tokens: tl.int32, heads: tl.int32,
    ROWS: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a tile of rows through all parts, as a softmax goes through keys."""
    token, head, live = rows_of(tl.program_id(0), tokens, heads, ROWS)
    outs += token * token_stride + head * head_stride
    lses += token * lses_token_stride + head
    peak, mass = tl.full((ROWS,), NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, LANES), tl.float32)
    for _ in range(parts):
        own = tl.load(lses, live, other=NOTHING)
        holds = tl.abs(own) < -NOTHING
        own = tl.where(holds, own, NOTHING)
        new_peak = tl.maximum(peak, own)
        base = finite(new_peak)
        weight, decay = tl.exp(own - base), tl.exp(peak - base)
        rows = load_rows(outs, holds, HEAD, LANES, ALIGNED).to(tl.float32)
        total = decay[:, None] * total + weight[:, None] * rows
        peak, mass = new_peak, decay * mass + weight
        outs += part_stride
        lses += lses_part_stride
    rows = total * tl.where(mass == 0, 0.0, 1 / mass)[:, None]
    store_rows(out + token * out_token_stride + head * out_head_stride, live, rows, HEAD, ALIGNED)
    tl.store(lse + token * lse_stride + head, peak + tl.log(mass), live)
