"""Mamba-2's recurrence for a prefill, in chunks of 64 tokens on tensor cores.

Let S be the state before a chunk, g the running sum of its a d, and D[i, j] = exp(g_i - g_j) for
j <= i. Then

    y = exp(g) C S^T + (D * C B^T * d) X;    S = exp(g_last) S + (exp(g_last - g) d X)^T B

`prepare` makes d and g for all chunks at once. `carry` then goes through them.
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
from oracle.targets.triton.scan import require_batch, softplus, ssm

HEADS = tl.constexpr(16)  # in one program of `prepare`


@kernel("ssm", dtypes=DTYPES, padding_slot=-1, promises=PROMISES)
def chunked_ssm(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, state_slots: Tensor,
    query_start: Tensor, has_state: Tensor | None = None, dt_bias: Tensor | None = None,
    skip: Tensor | None = None, gate: Tensor | None = None, *, out: Tensor,
) -> None:  # fmt: skip
    """As `ssm`, which it calls where chunks do not suit."""
    require_shapes(state_slots=(state_slots, (-1,)))
    seqs, batch = len(state_slots), (state_slots, query_start, has_state)
    require_batch(x, dt, a, b, c, dt_bias, skip, gate, out, state, seqs, query_start, has_state)
    if not seqs or not suits_chunks(x, state, seqs):
        ssm(x, dt, a, b, c, state, *batch, dt_bias, skip, gate, out=out)
        return

    (tokens, heads, size), gates = x.shape, x if gate is None else gate
    chunks, tiling = tokens // CHUNK.value + seqs, state_tiling(state)
    steps = x.new_empty(chunks, heads, 2, CHUNK.value, dtype=torch.float32)  # d and g
    prepare[chunks, triton.cdiv(heads, HEADS.value)](
        dt, dt.stride(0), a, dt_bias, steps, heads, query_start, seqs, seqs.bit_length()
    )
    carry[seqs * triton.cdiv(size, BLOCK.value), heads](
        x, *x.stride()[:2], steps, b, *b.stride()[:2], c, *c.stride()[:2],
        skip, gate, *gates.stride()[:2], out, *out.stride()[:2],
        state, *state.stride()[:3], *batch, heads // b.shape[1],
        SIZE=size, ALIGNED=is_aligned(x, b, c, gates, out, state), **tiling,
        num_stages=stages_for(2 * tiling["LANES"] + 2 * BLOCK.value, state, 2),
    )  # fmt: skip


@unspecialised_jit
def prepare(
    dt: tl.tensor, dt_stride: tl.int64, a: tl.tensor, dt_bias: tl.tensor, steps: tl.tensor,
    heads: tl.int64, query_start: tl.tensor, seqs: tl.int32, seq_bits: tl.int32,
) -> None:  # fmt: skip
    """One program: a chunk, and a few heads. Past the end of the sequence d is 0."""
    chunk, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    seq, first = chunk_at(chunk, query_start, seqs, seq_bits)
    token = first + tl.arange(0, CHUNK)[None, :]
    real = head < heads
    live = real[:, None] & (token < tl.load(query_start + seq + 1))
    raw = tl.load(dt + token * dt_stride + head[:, None], live, other=0.0).to(tl.float32)
    if dt_bias is not None:
        raw += tl.load(dt_bias + head, real, other=0.0)[:, None]
    d = tl.where(live, softplus(raw), 0.0)
    g = tl.cumsum(tl.load(a + head, real, other=0.0)[:, None] * d, 1)
    steps += (chunk * heads + head) * 2 * CHUNK
    store_rows(steps, real, d, CHUNK, True)
    store_rows(steps + CHUNK, real, g, CHUNK, True)


@unspecialised_jit
def carry(
    x: tl.tensor, x_stride: tl.int64, x_head_stride: tl.int64, steps: tl.tensor,
    b: tl.tensor, b_stride: tl.int64, b_group_stride: tl.int64,
    c: tl.tensor, c_stride: tl.int64, c_group_stride: tl.int64, skip: tl.tensor,
    gate: tl.tensor, gate_stride: tl.int64, gate_head_stride: tl.int64,
    out: tl.tensor, out_stride: tl.int64, out_head_stride: tl.int64,
    pool: tl.tensor, slot_stride: tl.int64, pool_head_stride: tl.int64, row_stride: tl.int64,
    slots: tl.tensor, query_start: tl.tensor, has_state: tl.tensor, group_size: tl.int32,
    SIZE: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a block of the rows of one head's state, in float32."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    seq, block, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.program_id(1)
    start, end = tl.load(query_start + seq), tl.load(query_start + seq + 1)
    slot = tl.load(slots + seq)
    if (slot < 0) | (start == end):
        return
    row = block * BLOCK + tl.arange(0, BLOCK)
    cells = pool + slot * slot_stride + head * pool_head_stride + row * row_stride
    known = row < SIZE if has_state is None else (row < SIZE) & tl.load(has_state + seq)
    state = load_rows(cells, known, HEAD, LANES, ALIGNED).to(tl.float32)
    x, out = x + head * x_head_stride, out + head * out_head_stride
    b, c = b + head // group_size * b_group_stride, c + head // group_size * c_group_stride
    direct = None if skip is None else tl.load(skip + head)
    index = tl.arange(0, CHUNK)

    for first in range(start, end, CHUNK):
        token, live = first + index, index < end - first
        key = load_rows(b + token * b_stride, live, HEAD, LANES, ALIGNED)
        query = load_rows(c + token * c_stride, live, HEAD, LANES, ALIGNED)
        places, wanted = block_tile(x + token * x_stride, live, block, SIZE, ALIGNED)
        value = tl.load(places, wanted, other=0.0)
        chunk = (first // CHUNK + seq).to(tl.int64)
        own = steps + (chunk * tl.num_programs(1) + head) * 2 * CHUNK
        d, g = tl.load(own + index), tl.load(own + CHUNK + index)
        last = tl.load(own + 2 * CHUNK - 1)

        scores = (tl.dot(query, key.T) * decays_within(g) * d[None, :]).to(key.dtype)
        y = tl.dot(scores, value, tl.exp(g)[:, None] * tl.dot(query, state.to(key.dtype).T))
        written = (value * (d * tl.exp(last - g))[:, None]).to(key.dtype)
        state = tl.dot(written.T, key, tl.exp(last) * state)
        if direct is not None:
            y += direct * value
        if gate is not None:
            starts = gate + token * gate_stride + head * gate_head_stride
            z = tl.load(block_tile(starts, live, block, SIZE, ALIGNED)[0], wanted).to(tl.float32)
            y *= z * tl.sigmoid(z)
        places, _ = block_tile(out + token * out_stride, live, block, SIZE, ALIGNED)
        tl.store(places, y, wanted)
    store_rows(cells, row < SIZE, state, HEAD, ALIGNED)
