"""The delta rule for a prefill, in chunks of 64 tokens on tensor cores.

Let S be the state before a chunk, g the running sum of its log decays, and D[i, j] = exp(g_i - g_j)
for j <= i. What the chunk's tokens add to the state under their keys is

    U = (D * inverse(I + beta tril(K K^T, -1)) beta) (V - exp(g) K S^T)

and then out = exp(g) Q S^T + (D * Q K^T) U, and S = exp(g_last) S + (exp(g_last - g) U)^T K.
`prepare` makes all that does not need S, for all chunks at once. `carry` then goes through them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.chunks import (
    BLOCK,
    CHUNK,
    block_tile,
    chunk_at,
    decays_within,
    stages_for,
    state_tiling,
    suits_chunks,
)
from oracle.targets.triton.common import (
    DTYPES,
    PROMISES,
    is_aligned,
    load_rows,
    require_shapes,
    store_rows,
    unspecialised_jit,
)
from oracle.targets.triton.delta import delta_rule, require_batch


@kernel("delta_rule", dtypes=DTYPES, promises=PROMISES, padding_slot=-1, max_beta=2)
def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
    state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    *, scale: float, l2norm: bool, out: Tensor,
) -> None:  # fmt: skip
    """As `delta_rule`, which it calls where chunks do not suit."""
    require_shapes(log_decay=(log_decay, v.shape[:2]), state_slots=(state_slots, (-1,)))
    seqs, batch = len(state_slots), (state_slots, query_start, has_state)
    require_batch(q, k, v, beta, state, seqs, query_start, has_state, out)
    if not seqs or not suits_chunks(v, state, seqs):
        delta_rule(q, k, v, beta, log_decay, state, *batch, scale=scale, l2norm=l2norm, out=out)
        return

    (tokens, heads, V), k_heads, tiling = v.shape, k.shape[1], state_tiling(state)
    units = q.new_empty(tokens, k_heads, 2, tiling["LANES"])  # q and k, normalised
    weights = q.new_empty(tokens, heads, 2, CHUNK.value)  # the factors before V and before U
    sums = q.new_empty(heads, tokens, dtype=torch.float32)
    prepared = units, weights, sums, tokens, heads, k_heads
    prepare[tokens // CHUNK.value + seqs, k_heads](
        q, *q.stride()[:2], k, *k.stride()[:2], beta, beta.stride(0),
        log_decay, log_decay.stride(0), *prepared, state_slots, query_start,
        seqs, seqs.bit_length(), int(l2norm), ALIGNED=is_aligned(q, k), **tiling,
    )  # fmt: skip
    carry[seqs * triton.cdiv(V, BLOCK.value), heads](
        v, *v.stride()[:2], out, *out.stride()[:2], state, *state.stride()[:3], *prepared, *batch,
        scale, V=V, ALIGNED=is_aligned(v, out, state), **tiling,
        num_stages=stages_for(2 * tiling["LANES"] + 2 * CHUNK.value + BLOCK.value, state, 3),
    )  # fmt: skip


@unspecialised_jit
def prepare(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k: tl.tensor, k_token_stride: tl.int64, k_head_stride: tl.int64,
    beta: tl.tensor, beta_stride: tl.int64, log_decay: tl.tensor, decay_stride: tl.int64,
    units: tl.tensor, weights: tl.tensor, sums: tl.tensor,
    tokens: tl.int64, heads: tl.int32, k_heads: tl.int32,
    slots: tl.tensor, query_start: tl.tensor, seqs: tl.int32, seq_bits: tl.int32, l2norm: tl.int32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a chunk, and the heads that share one head of q and k."""
    k_head = tl.program_id(1)
    seq, first = chunk_at(tl.program_id(0), query_start, seqs, seq_bits)
    end = tl.load(query_start + seq + 1)
    if (first >= end) | (tl.load(slots + seq) < 0):
        return
    token = first + tl.arange(0, CHUNK).to(tl.int64)
    live = token < end
    q += token * q_token_stride + k_head * q_head_stride
    k += token * k_token_stride + k_head * k_head_stride
    query = normalised(load_rows(q, live, HEAD, LANES, ALIGNED), l2norm)
    key = normalised(load_rows(k, live, HEAD, LANES, ALIGNED), l2norm)
    units += (token * k_heads + k_head) * 2 * LANES
    store_rows(units, live, query, LANES, True)
    store_rows(units + LANES, live, key, LANES, True)

    overlaps, reads = tl.dot(key, key.T), tl.dot(query, key.T)
    group = heads // k_heads
    for head in range(k_head * group, (k_head + 1) * group):
        rate = tl.load(beta + token * beta_stride + head, live, other=0.0).to(tl.float32)
        g = tl.cumsum(tl.load(log_decay + token * decay_stride + head, live, other=0.0))
        tl.store(sums + head * tokens + token, g, live)
        decays = decays_within(g)
        solver = inverse(rate[:, None] * overlaps, key.dtype) * rate[None, :]
        rows = weights + (token * heads + head) * 2 * CHUNK
        store_rows(rows, live, solver * decays, CHUNK, True)
        store_rows(rows + CHUNK, live, reads * decays, CHUNK, True)


@triton.jit
def normalised(x: tl.tensor, l2norm: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) + 1e-6)
    return (wide * tl.where(l2norm != 0, factor, 1.0)).to(x.dtype)


@triton.jit
def inverse(a: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of I + tril(a, -1). Each step joins the inverses of neighbouring blocks on the diagonal."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    x = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -a, 0.0))
    for level in tl.static_range(1, 6):
        between = tl.where((i > j) & ((i ^ j) >> level == 1), a, 0.0).to(DTYPE)
        blocks = x.to(DTYPE)
        x -= tl.dot(tl.dot(blocks, between).to(DTYPE), blocks)
    return x


@unspecialised_jit
def carry(
    v: tl.tensor, v_token_stride: tl.int64, v_head_stride: tl.int64,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    pool: tl.tensor, slot_stride: tl.int64, pool_head_stride: tl.int64, row_stride: tl.int64,
    units: tl.tensor, weights: tl.tensor, sums: tl.tensor,
    tokens: tl.int64, heads: tl.int32, k_heads: tl.int32,
    slots: tl.tensor, query_start: tl.tensor, has_state: tl.tensor, scale: tl.float32,
    V: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a block of the rows of one head's state, transposed and in float32."""
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    seq, block, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.program_id(1)
    start, end = tl.load(query_start + seq), tl.load(query_start + seq + 1)
    slot = tl.load(slots + seq)
    if (slot < 0) | (start == end):
        return
    pool += slot * slot_stride + head * pool_head_stride
    row = block * BLOCK + tl.arange(0, BLOCK)
    cells, known = pool + row * row_stride, (row < V) & tl.load(has_state + seq)
    state = load_rows(cells, known, HEAD, LANES, ALIGNED).to(tl.float32).T
    v, out, sums = v + head * v_head_stride, out + head * out_head_stride, sums + head * tokens
    k_head = head // (heads // k_heads)

    for first in range(start, end, CHUNK):
        token = first + tl.arange(0, CHUNK).to(tl.int64)
        live = token < end
        vectors = units + (token * k_heads + k_head) * 2 * LANES
        query = load_rows(vectors, live, LANES, LANES, True)
        key = load_rows(vectors + LANES, live, LANES, LANES, True)
        factors = weights + (token * heads + head) * 2 * CHUNK
        solver = load_rows(factors, live, CHUNK, CHUNK, True)
        reads = load_rows(factors + CHUNK, live, CHUNK, CHUNK, True)
        places, wanted = block_tile(v + token * v_token_stride, live, block, V, ALIGNED)
        value = tl.load(places, wanted, other=0.0)
        g = tl.load(sums + tl.minimum(token, end - 1))[:, None]
        last = tl.load(sums + tl.minimum(first + CHUNK, end) - 1)

        old = state.to(key.dtype)
        added = tl.dot(solver, (value - tl.exp(g) * tl.dot(key, old)).to(key.dtype))
        read = tl.dot(reads, added.to(key.dtype), tl.exp(g) * tl.dot(query, old))
        state = tl.dot(key.T, (tl.exp(last - g) * added).to(key.dtype), tl.exp(last) * state)
        places, _ = block_tile(out + token * out_token_stride, live, block, V, ALIGNED)
        tl.store(places, scale * read, wanted)
    store_rows(cells, row < V, state.T, HEAD, ALIGNED)
