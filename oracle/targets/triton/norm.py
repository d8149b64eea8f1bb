"""RMS norm of each head of the queries and keys, in place and in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    DTYPES,
    is_aligned,
    lanes_for,
    load_rows,
    store_rows,
    unspecialised_jit,
)

TILE_ELEMENTS = 4096


@kernel("qk_norm", dtypes=DTYPES, promises=["deterministic"])
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *, eps: float, k_eps: float
) -> None:
    """x = x / sqrt(mean(x^2) + eps) * weight, computed in float32 and rounded once."""
    (tokens, q_heads, head_size), kv_heads = q.shape, k.shape[1]
    if tokens == 0:
        return
    lanes = lanes_for(head_size)
    rows = max(1, TILE_ELEMENTS // lanes)
    q_tiles, k_tiles = triton.cdiv(tokens * q_heads, rows), triton.cdiv(tokens * kv_heads, rows)
    normalise_both[(q_tiles + k_tiles,)](
        *(q, *q.stride()[:2], q_weight, float(eps)),
        *(k, *k.stride()[:2], k_weight, float(k_eps)),
        *(tokens, q_tiles),
        Q_HEADS=q_heads,
        KV_HEADS=kv_heads,
        ROWS=rows,
        HEAD=head_size,
        LANES=lanes,
        ALIGNED=is_aligned(q, k),
    )


@unspecialised_jit
def normalise_both(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    q_weight: tl.tensor, q_eps: tl.float32,
    k: tl.tensor, k_token_stride: tl.int64, k_head_stride: tl.int64,
    k_weight: tl.tensor, k_eps: tl.float32,
    tokens: tl.int32, q_tiles: tl.int32,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """The first `q_tiles` programs take q, and the others k."""
    tile = tl.program_id(0)
    if tile < q_tiles:
        normalise(
            q, q_token_stride, q_head_stride, q_weight, q_eps, tokens, tile,
            Q_HEADS, ROWS, HEAD, LANES, ALIGNED,
        )  # fmt: skip
    else:
        normalise(
            k, k_token_stride, k_head_stride, k_weight, k_eps, tokens, tile - q_tiles,
            KV_HEADS, ROWS, HEAD, LANES, ALIGNED,
        )  # fmt: skip


@triton.jit
def normalise(
    x: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    weight: tl.tensor, eps: tl.tensor, tokens: tl.tensor, tile: tl.tensor,
    HEADS: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of rows, each one head of one token."""
    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    starts, live = x + token * token_stride + head * head_stride, token < tokens
    values = load_rows(starts, live, HEAD, LANES, ALIGNED).to(tl.float32)
    lane = tl.arange(0, LANES)
    gain = tl.load(weight + lane, lane < HEAD, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / HEAD + eps)
    store_rows(starts, live, values * inverse_rms[:, None] * gain[None, :], HEAD, ALIGNED)
