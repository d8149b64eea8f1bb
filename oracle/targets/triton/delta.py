"""The delta rule, token by token in float32.

The rows of a state do not affect each other, so a program keeps a few of them in registers for a
whole sequence. Every token takes the same steps, wherever a batch or a sequence is cut.
"""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import (
    DTYPES,
    INTERPRETER,
    ROW_PROMISES,
    aligned_like,
    chip_of,
    in_eights,
    lanes_for,
    moved,
    overlapping,
    place_in_grid,
    require_shapes,
    take_turn,
    unspecialised_jit,
)

_PROMISES = (*ROW_PROMISES, "chunk_invariant", "page_invariant")
_WARP_ELEMENTS = 1024  # of the state in one program
_INTERPRETED_ELEMENTS = 2**14  # the same where each step costs milliseconds


@kernel("delta_rule", dtypes=DTYPES, promises=_PROMISES, padding_slot=-1, max_beta=2)
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
    state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    *, scale: float, l2norm: bool, out: Tensor,
) -> None:  # fmt: skip
    """Fill `out` and update `state`. A sequence whose slot is negative is padding."""
    require_shapes(log_decay=(log_decay, v.shape[:2]), state_slots=(state_slots, (-1,)))
    batch = state_slots[:, None], query_start, has_state, None
    _launch(q, k, v, beta, log_decay[..., None], state, *batch, scale, l2norm, out)


@kernel("delta_rule", dtypes=DTYPES, promises=_PROMISES, padding_slot=-1, max_beta=2)
def delta_rule_by_channel(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, channel_log_decay: Tensor,
    state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    *, scale: float, l2norm: bool, out: Tensor,
) -> None:  # fmt: skip
    """The same, with a decay for each lane of K."""
    require_shapes(
        channel_log_decay=(channel_log_decay, (*v.shape[:2], k.shape[-1])),
        state_slots=(state_slots, (-1,)),
    )
    batch = state_slots[:, None], query_start, has_state, None
    _launch(q, k, v, beta, channel_log_decay, state, *batch, scale, l2norm, out)


@kernel("delta_rule", dtypes=DTYPES, promises=_PROMISES, padding_slot=-1)
def delta_rule_drafts(
    q: Tensor, k: Tensor, v: Tensor,
    a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor, raw_beta: Tensor,
    state: Tensor, draft_slots: Tensor, num_accepted: Tensor,
    query_start: Tensor, has_state: Tensor,
    *, scale: float, l2norm: bool, max_beta: float, min_log_decay: float | None, out: Tensor,
) -> None:  # fmt: skip
    """A step of speculative decoding, on the layer's raw gates. It stores each token's state."""
    require_shapes(
        a_log=(a_log, v.shape[1:2]),
        dt_bias=(dt_bias, v.shape[1:2]),
        raw_decay=(raw_decay, v.shape[:2]),
        draft_slots=(draft_slots, (-1, -1)),
    )
    batch = draft_slots, query_start, has_state, num_accepted
    raw = a_log, dt_bias, max_beta, min_log_decay
    _launch(q, k, v, raw_beta, raw_decay[..., None], state, *batch, scale, l2norm, out, *raw)


def require_batch(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, state: Tensor,
    seqs: int, query_start: Tensor, has_state: Tensor, out: Tensor,
) -> None:  # fmt: skip
    require_shapes(v=(v, (-1, -1, -1)), q=(q, (len(v), -1, -1)))
    (_, heads, V), (_, k_heads, K) = v.shape, q.shape
    require_shapes(
        k=(k, q.shape),
        beta=(beta, v.shape[:2]),
        state=(state, (-1, heads, V, K)),
        query_start=(query_start, (seqs + 1,)),
        has_state=(has_state, (seqs,)),
        out=(out, v.shape),
    )
    if heads % k_heads:
        raise UsageError(f"the {k_heads} heads of k do not divide the {heads} of v")


def _launch(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, state: Tensor,
    slots: Tensor, query_start: Tensor, has_state: Tensor, num_accepted: Tensor | None,
    scale: float, l2norm: bool, out: Tensor,
    a_log: Tensor | None = None, dt_bias: Tensor | None = None,
    max_beta: float = 1.0, min_log_decay: float | None = None,
) -> None:  # fmt: skip
    """`decay` is [tokens, heads, 1 or K], and `slots` [seqs, 1 or drafts]."""
    require_batch(q, k, v, beta, state, len(slots), query_start, has_state, out)
    seqs, (_, heads, V), (_, k_heads, K) = len(slots), v.shape, q.shape
    require_shapes(num_accepted=(num_accepted, (seqs,)))
    lanes = lanes_for(max(K, 128))  # as in models, so that smaller heads need no other compilation
    elements = _INTERPRETED_ELEMENTS if chip_of(v.device) is INTERPRETER else _WARP_ELEMENTS
    rows = max(elements // lanes, 1)
    aligned, (q, k) = aligned_like(state, q, k)
    scan[(seqs * heads * triton.cdiv(V, rows),)](
        q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2], out, *out.stride()[:2],
        beta, beta.stride(0), decay, *decay.stride()[:2], a_log, dt_bias,
        state, *state.stride()[:3], slots, slots.stride(0), query_start, has_state, num_accepted,
        scale, float(max_beta), float(min_log_decay or 0), int(l2norm),
        heads, heads // k_heads, K, V, LANES=lanes, ROWS=rows, BY_CHANNEL=decay.shape[2] > 1,
        ALIGNED=aligned, **overlapping(v.device),
        num_warps=1,  # so that no sum needs a barrier
    )  # fmt: skip


@unspecialised_jit
def scan(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k: tl.tensor, k_token_stride: tl.int64, k_head_stride: tl.int64,
    v: tl.tensor, v_token_stride: tl.int64, v_head_stride: tl.int64,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    beta: tl.tensor, beta_stride: tl.int64,
    decay: tl.tensor, decay_token_stride: tl.int64, decay_head_stride: tl.int64,
    a_log: tl.tensor, dt_bias: tl.tensor,
    pool: tl.tensor, slot_stride: tl.int64, pool_head_stride: tl.int64, row_stride: tl.int64,
    slots: tl.tensor, slots_stride: tl.int64,
    query_start: tl.tensor, has_state: tl.tensor, num_accepted: tl.tensor,
    scale: tl.float32, max_beta: tl.float32, min_log_decay: tl.float32,
    l2norm: tl.int32, heads: tl.int32, group: tl.int32, K: tl.int32, V: tl.int32,
    LANES: tl.constexpr, ROWS: tl.constexpr, BY_CHANNEL: tl.constexpr,
    ALIGNED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(OVERLAP)
    seq, head, block = place_in_grid(heads, tl.cdiv(V, ROWS))
    first, end = tl.load(query_start + seq), tl.load(query_start + seq + 1)
    slots += seq * slots_stride
    slot = tl.load(slots).to(tl.int64)
    if (slot < 0) | (first == end):
        return
    if num_accepted is not None:
        slot = tl.load(slots + tl.load(num_accepted + seq) - 1).to(tl.int64)

    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    in_v, in_k = row < V, lane < in_eights(K, ALIGNED)
    pool += head * pool_head_stride + row * row_stride + lane
    carried = in_v & in_k & tl.load(has_state + seq)
    state = tl.load(moved(pool, slot * slot_stride, ALIGNED), carried, other=0.0).to(tl.float32)

    q += head // group * q_head_stride + lane
    k += head // group * k_head_stride + lane
    v += head * v_head_stride + row
    out += head * out_head_stride + row
    decay += head * decay_head_stride
    if a_log is not None:
        speed = tl.exp(tl.load(a_log + head).to(tl.float32))
        bias = tl.load(dt_bias + head).to(tl.float32)
    for token in tl.range(first.to(tl.int64), end, num_stages=3):
        query = tl.load(moved(q, token * q_token_stride, ALIGNED), in_k, other=0.0).to(tl.float32)
        key = tl.load(moved(k, token * k_token_stride, ALIGNED), in_k, other=0.0).to(tl.float32)
        if l2norm:
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        value = tl.load(v + token * v_token_stride, in_v, other=0.0).to(tl.float32)
        rate = tl.load(beta + token * beta_stride + head).to(tl.float32)
        if BY_CHANNEL:
            g = tl.load(decay + token * decay_token_stride + lane, in_k, other=0.0)
        else:
            g = tl.load(decay + token * decay_token_stride).to(tl.float32)
        if a_log is not None:
            rate = max_beta / (1 + tl.exp(-rate))
            g = log_decay_of(g + bias, speed, min_log_decay)

        state *= tl.exp(g)
        state += rate * (value - tl.sum(state * key, 1, keep_dims=True)) * key
        read = scale * tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + token * out_token_stride, read, in_v)
        if num_accepted is not None:
            draft = tl.load(slots + token - first)
            tl.store(moved(pool, draft * slot_stride, ALIGNED), state, in_v & in_k)
    if num_accepted is None:
        tl.store(moved(pool, slot * slot_stride, ALIGNED), state, in_v & in_k)


@triton.jit
def log_decay_of(x: tl.tensor, speed: tl.tensor, least: tl.tensor) -> tl.tensor:
    """`least` is 0 for a layer without a floor."""
    if least < 0:
        g = least / (1 + tl.exp(-speed * x))
    else:
        g = -speed * (tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))))
    return g
