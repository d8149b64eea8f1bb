"""Mamba-2's recurrence for a prefill, in chunks of 64 tokens on tensor cores.

Let S be the state before a chunk, g the running sum of its a d, and D[i, j] = exp(g_i - g_j) for
j <= i. Then

    y = exp(g) C S^T + (D * C B^T * d) X;    S = exp(g_last) S + X^T (exp(g_last - g) d B)
"""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.chunks import (
    BLOCK,
    CHUNK,
    block_tile,
    decays_within,
    state_tile,
    state_tiling,
    suits_chunks,
)
from oracle.targets.triton.common import (
    DTYPES,
    PROMISES,
    is_aligned,
    load_rows,
    require_shapes,
    unspecialised_jit,
)
from oracle.targets.triton.scan import require_batch, softplus, ssm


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

    (_, heads, size), gates = x.shape, x if gate is None else gate
    carry[seqs * triton.cdiv(size, BLOCK.value), heads](
        x, *x.stride()[:2], dt, dt.stride(0), a, b, *b.stride()[:2], c, *c.stride()[:2],
        dt_bias, skip, gate, *gates.stride()[:2], out, *out.stride()[:2],
        state, *state.stride()[:3], *batch, heads // b.shape[1],
        SIZE=size, ALIGNED=is_aligned(x, b, c, gates, out), num_stages=2, **state_tiling(state),
    )  # fmt: skip


@unspecialised_jit
def carry(
    x: tl.tensor, x_stride: tl.int64, x_head_stride: tl.int64, dt: tl.tensor, dt_stride: tl.int64,
    a: tl.tensor, b: tl.tensor, b_stride: tl.int64, b_group_stride: tl.int64,
    c: tl.tensor, c_stride: tl.int64, c_group_stride: tl.int64, dt_bias: tl.tensor, skip: tl.tensor,
    gate: tl.tensor, gate_stride: tl.int64, gate_head_stride: tl.int64,
    out: tl.tensor, out_stride: tl.int64, out_head_stride: tl.int64,
    pool: tl.tensor, slot_stride: tl.int64, pool_head_stride: tl.int64, row_stride: tl.int64,
    slots: tl.tensor, query_start: tl.tensor, has_state: tl.tensor, group_size: tl.int32,
    SIZE: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program: a block of the rows of one head's state, transposed and in float32."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    seq, block, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks, tl.program_id(1)
    start, end = tl.load(query_start + seq), tl.load(query_start + seq + 1)
    slot = tl.load(slots + seq)
    if (slot < 0) | (start == end):
        return
    pool += slot * slot_stride + head * pool_head_stride
    cells, real = state_tile(pool, row_stride, block, SIZE, HEAD, LANES)
    known = real if has_state is None else real & tl.load(has_state + seq)
    state = tl.load(cells, known, other=0.0).to(tl.float32)
    x, out = x + head * x_head_stride, out + head * out_head_stride
    b, c = b + head // group_size * b_group_stride, c + head // group_size * c_group_stride
    rate = tl.load(a + head)
    shift = 0.0 if dt_bias is None else tl.load(dt_bias + head)

    for first in range(start, end, CHUNK):
        token = first + tl.arange(0, CHUNK).to(tl.int64)
        live = token < end
        key = load_rows(b + token * b_stride, live, HEAD, LANES, ALIGNED)
        query = load_rows(c + token * c_stride, live, HEAD, LANES, ALIGNED)
        places, wanted = block_tile(x + token * x_stride, live, block, SIZE, ALIGNED)
        value = tl.load(places, wanted, other=0.0)
        raw = tl.load(dt + token * dt_stride + head, live, other=0.0).to(tl.float32)
        d = tl.where(live, softplus(raw + shift), 0.0)
        g = tl.cumsum(rate * d)
        last = tl.min(g)  # no term is positive

        scores = (tl.dot(query, key.T) * decays_within(g) * d[None, :]).to(key.dtype)
        y = tl.dot(scores, value, tl.exp(g)[:, None] * tl.dot(query, state.to(key.dtype)))
        written = (key * (d * tl.exp(last - g))[:, None]).to(key.dtype)
        state = tl.dot(written.T, value, tl.exp(last) * state)
        if skip is not None:
            y += tl.load(skip + head) * value
        if gate is not None:
            starts = gate + token * gate_stride + head * gate_head_stride
            z = tl.load(block_tile(starts, live, block, SIZE, ALIGNED)[0], wanted).to(tl.float32)
            y *= z * tl.sigmoid(z)
        places, _ = block_tile(out + token * out_stride, live, block, SIZE, ALIGNED)
        tl.store(places, y, wanted)
    tl.store(cells, state, real)
