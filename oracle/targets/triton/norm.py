"""RMS norm of each head of the queries and keys, in place and in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    DTYPES,
    ROW_PROMISES,
    WEIGHT_DTYPES,
    load_rows,
    overlapping,
    require_shapes,
    row_sizes,
    rows_of,
    store_rows,
    take_turn,
    tiles_of,
    unspecialised_jit,
)


@kernel("qk_norm", dtypes=DTYPES, promises=ROW_PROMISES)
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *, eps: float, k_eps: float
) -> None:
    """x = x / sqrt(mean(x^2) + eps) * weight, computed in float32 and rounded once."""
    launch(q, k, q_weight, k_weight, eps, k_eps, weight_offset=0)


@kernel(
    "qk_norm", dtypes=DTYPES, weight_dtypes=WEIGHT_DTYPES, promises=ROW_PROMISES, weight_offset=1
)
def gemma_qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *, eps: float) -> None:
    """The same with 1 + weight, as in Gemma 3 and Qwen3.5."""
    launch(q, k, q_weight, k_weight, eps, eps, weight_offset=1)


def launch(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    eps: float, k_eps: float, weight_offset: int,
) -> None:  # fmt: skip
    require_shapes(
        q=(q, (-1, -1, -1)),
        k=(k, (len(q), -1, q.shape[-1])),
        q_weight=(q_weight, q.shape[-1:]),
        k_weight=(k_weight, q.shape[-1:]),
    )
    sizes = row_sizes(q, k, q_weight, k_weight)
    q_tiles, k_tiles = tiles_of(q, sizes["ROWS"]), tiles_of(k, sizes["ROWS"])
    normalise_both[(q_tiles + k_tiles,)](
        q, *q.stride()[:2], q_weight, float(eps),
        k, *k.stride()[:2], k_weight, float(k_eps),
        len(q), q_tiles,
        Q_HEADS=q.shape[1], KV_HEADS=k.shape[1], OFFSET=weight_offset,
        **sizes, **overlapping(q.device),
    )  # fmt: skip


@unspecialised_jit
def normalise_both(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    q_weight: tl.tensor, q_eps: tl.float32,
    k: tl.tensor, k_token_stride: tl.int64, k_head_stride: tl.int64,
    k_weight: tl.tensor, k_eps: tl.float32,
    tokens: tl.int32, q_tiles: tl.int32,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The first `q_tiles` programs take q, and the others k."""
    take_turn(OVERLAP)
    tile = tl.program_id(0)
    if tile < q_tiles:
        token, head, live = rows_of(tile, tokens, Q_HEADS, ROWS)
        starts = q + token * q_token_stride + head * q_head_stride
        normalise(starts, live, q_weight, q_eps, OFFSET, HEAD, LANES, ALIGNED)
    else:
        token, head, live = rows_of(tile - q_tiles, tokens, KV_HEADS, ROWS)
        k_starts = k + token * k_token_stride + head * k_head_stride
        normalise(k_starts, live, k_weight, k_eps, OFFSET, HEAD, LANES, ALIGNED)


@triton.jit
def normalise(
    starts: tl.tensor, live: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    values = load_rows(starts, live, HEAD, LANES, ALIGNED).to(tl.float32)
    gain = load_rows(tl.broadcast_to(weight, live.shape), live, HEAD, LANES, ALIGNED)
    gain = gain.to(tl.float32) + OFFSET if OFFSET else gain.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / HEAD + eps)
    store_rows(starts, live, values * inverse_rms[:, None] * gain, HEAD, ALIGNED)
