"""RoPE on three axes, and RoPE after the norm of each head. In place, and in one launch."""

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
from oracle.targets.triton.rotary import count_pairs, load_lanes, partners

Norm = tuple[Tensor | None, float]  # a weight, or None for no norm, and eps


@kernel("rope", dtypes=DTYPES, promises=ROW_PROMISES)
def mrope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, axis_map: Tensor,
    *, interleaved: bool = False,
) -> None:  # fmt: skip
    """Pair i turns by the position in row axis_map[i]. A map can say any style of sections."""
    launch(q, k, positions, cos_sin, axis_map, interleaved, (None, 0), (None, 0))


@kernel("norm_rope", dtypes=DTYPES, promises=ROW_PROMISES)
def norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin: Tensor,
    *, eps: float, k_eps: float, interleaved: bool = False,
) -> None:  # fmt: skip
    """`qk_norm` and then `rope`, computed in float32 and rounded once."""
    launch(q, k, positions, cos_sin, None, interleaved, (q_weight, eps), (k_weight, k_eps))


@kernel("norm_rope", dtypes=DTYPES, promises=ROW_PROMISES, weight_offset=1)
def gemma_norm_mrope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin: Tensor,
    axis_map: Tensor, *, eps: float, interleaved: bool = False,
) -> None:  # fmt: skip
    """The same with 1 + weight and on three axes, as in Qwen3.5."""
    launch(q, k, positions, cos_sin, axis_map, interleaved, (q_weight, eps), (k_weight, eps), 1)


def launch(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, axis_map: Tensor | None,
    interleaved: bool, q_norm: Norm, k_norm: Norm, weight_offset: float = 0,
) -> None:  # fmt: skip
    pairs, (q_weight, q_eps), (k_weight, k_eps) = count_pairs(q, k, cos_sin), q_norm, k_norm
    require_shapes(
        positions=(positions, [len(q)] if axis_map is None else [3, len(q)]),
        axis_map=(axis_map, [pairs]),
        q_weight=(q_weight, q.shape[2:]),
        k_weight=(k_weight, q.shape[2:]),
    )
    sizes = row_sizes(q, k)
    q_tiles, k_tiles = tiles_of(q, sizes["ROWS"]), tiles_of(k, sizes["ROWS"])
    normalise_and_rotate[(q_tiles + k_tiles,)](
        q, *q.stride()[:2], q_weight, float(q_eps), k, *k.stride()[:2], k_weight, float(k_eps),
        float(weight_offset), positions, positions.stride(0), axis_map, cos_sin, cos_sin.stride(0),
        len(q), q_tiles, q.shape[1], k.shape[1],
        PAIRS=pairs, INTERLEAVED=bool(interleaved), **sizes,
    )  # fmt: skip


@unspecialised_jit
def normalise_and_rotate(
    x: tl.tensor, token_stride: tl.int64, head_stride: tl.int64, weight: tl.tensor, eps: tl.float32,
    k: tl.tensor, k_token_stride: tl.int64, k_head_stride: tl.int64,
    k_weight: tl.tensor, k_eps: tl.float32, weight_offset: tl.float32,
    positions: tl.tensor, axis_stride: tl.int64, axis_map: tl.tensor,
    cos_sin: tl.tensor, cos_sin_stride: tl.int64,
    tokens: tl.int32, q_tiles: tl.int32, heads: tl.int32, kv_heads: tl.int32,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """The first `q_tiles` programs take q, whose arguments come first, and the others k."""
    tile = tl.program_id(0)
    if tile >= q_tiles:
        tile, heads, eps = tile - q_tiles, kv_heads, k_eps
        x, token_stride, head_stride = k, k_token_stride, k_head_stride
        if weight is not None:
            weight = k_weight
    token, head, live = rows_of(tile, tokens, heads, ROWS)
    starts = x + token * token_stride + head * head_stride
    lane = tl.arange(0, LANES)[None, :]
    pair, partner, is_first = partners(lane, PAIRS, INTERLEAVED)
    turns = live[:, None] & (lane < 2 * PAIRS)

    rows = load_rows(starts, live, HEAD, LANES, ALIGNED)
    own, other = rows.to(tl.float32), load_lanes(starts, partner, turns, ALIGNED)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD + eps)
        gain = tl.load(weight + lane, lane < HEAD, other=0.0).to(tl.float32)
        other_gain = tl.load(weight + partner, lane < 2 * PAIRS, other=0.0).to(tl.float32)
        own = own * inverse_rms * (gain + weight_offset)
        other = other * inverse_rms * (other_gain + weight_offset)

    places = positions + token[:, None] + 0 * lane
    if axis_map is not None:
        places += tl.load(axis_map + pair, lane < 2 * PAIRS, other=0) * axis_stride
    angles = cos_sin + tl.load(places, turns, other=0) * cos_sin_stride + pair
    cos, sin = tl.load(angles, turns, other=1.0), tl.load(angles + PAIRS, turns, other=0.0)
    turned = tl.where(turns, own * cos + tl.where(is_first, -other, other) * sin, own)
    tl.debug_barrier()  # another warp may still have to read its partner from these rows
    store_rows(starts, live, turned.to(rows.dtype), HEAD, ALIGNED)
