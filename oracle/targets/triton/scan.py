"""Mamba-2's recurrence, a token at a time, with the state in registers and in float32.

A prefill and a decode are the same arithmetic, so with a float32 pool they give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import (
    DTYPES,
    INTERPRETER,
    ROW_PROMISES,
    Chip,
    aligned_like,
    chip_of,
    in_eights,
    moved,
    overlapping,
    place_in_grid,
    require_shapes,
    take_turn,
    unspecialised_jit,
)

PROMISES = (*ROW_PROMISES, "chunk_invariant")
_WARP_ELEMENTS = 1024  # of the state in one program
_INTERPRETED_ELEMENTS = 2**15  # the same where each step costs milliseconds


@kernel("ssm", dtypes=DTYPES, padding_slot=-1, promises=PROMISES)
def ssm(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, state_slots: Tensor,
    query_start: Tensor, has_state: Tensor | None = None, dt_bias: Tensor | None = None,
    skip: Tensor | None = None, gate: Tensor | None = None, *, out: Tensor,
) -> None:  # fmt: skip
    """Fill `out`, and leave each sequence's last state in its slot. A slot of -1 is padding."""
    require_shapes(state_slots=(state_slots, (-1,)))
    batch = state_slots, query_start, has_state, None
    _launch(x, dt, a, b, c, dt_bias, skip, gate, out, state, *batch)


@kernel("ssm", dtypes=DTYPES, padding_slot=-1, promises=ROW_PROMISES)
def ssm_drafts(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, draft_slots: Tensor,
    num_accepted: Tensor, query_start: Tensor, dt_bias: Tensor | None = None,
    skip: Tensor | None = None, gate: Tensor | None = None, *, out: Tensor,
) -> None:  # fmt: skip
    """The same from the last accepted draft's slot on. Each token's state gets a slot."""
    require_shapes(draft_slots=(draft_slots, (-1, -1)))
    batch = draft_slots, query_start, None, num_accepted
    _launch(x, dt, a, b, c, dt_bias, skip, gate, out, state, *batch)


def require_batch(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, gate: Tensor | None, out: Tensor, state: Tensor,
    seqs: int, query_start: Tensor, has_state: Tensor | None,
) -> None:  # fmt: skip
    require_shapes(x=(x, (-1, -1, -1)), b=(b, (len(x), -1, -1)))
    (tokens, heads, head), (_, groups, size) = x.shape, b.shape
    require_shapes(
        dt=(dt, (tokens, heads)), a=(a, (heads,)), c=(c, b.shape), dt_bias=(dt_bias, (heads,)),
        skip=(skip, (heads,)), gate=(gate, x.shape), out=(out, x.shape),
        state=(state, (-1, heads, head, size)), query_start=(query_start, (seqs + 1,)),
        has_state=(has_state, (seqs,)),
    )  # fmt: skip
    if heads % groups:
        raise UsageError(f"the {groups} groups of b do not divide the {heads} heads of x")


def _launch(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, gate: Tensor | None, out: Tensor, state: Tensor, slots: Tensor,
    query_start: Tensor, has_state: Tensor | None, num_accepted: Tensor | None,
) -> None:  # fmt: skip
    seqs = len(slots)
    require_batch(x, dt, a, b, c, dt_bias, skip, gate, out, state, seqs, query_start, has_state)
    require_shapes(num_accepted=(num_accepted, (seqs,)))
    (_, heads, head), (_, groups, size) = x.shape, b.shape
    together, lanes, cells = _tile(chip_of(x.device), heads, head, size)
    # What is missing gets a stand-in that is never read, so that one compiled kernel serves all.
    given = [int(each is not None) for each in (dt_bias, skip, gate)]
    dt_bias, skip = (a if each is None else each for each in (dt_bias, skip))
    gate = x if gate is None else gate
    aligned, (b, c) = aligned_like(state, b, c)
    scan[(seqs * triton.cdiv(heads, together) * triton.cdiv(head, lanes),)](
        x, *x.stride()[:2], dt, dt.stride(0), a, b, *b.stride()[:2], c, *c.stride()[:2], dt_bias,
        skip, gate, *gate.stride()[:2], *given, out, *out.stride()[:2],
        state, *state.stride()[:3], slots, slots.stride(0), query_start, has_state, num_accepted,
        heads, heads // groups, head, size, HEADS=together, LANES=lanes, CELLS=cells,
        ALIGNED=aligned, **overlapping(x.device),
        num_warps=1,  # so that no sum needs a barrier
    )  # fmt: skip


def _tile(chip: Chip, heads: int, head: int, size: int) -> tuple[int, int, int]:
    """The heads, lanes and cells of one program. On a GPU they depend on N alone."""
    cells = triton.next_power_of_2(size)
    if chip is not INTERPRETER:
        return 1, max(1, min(16, _WARP_ELEMENTS // cells)), cells
    rows = max(1, _INTERPRETED_ELEMENTS // cells)
    lanes = min(rows, triton.next_power_of_2(head))
    return min(rows // lanes, triton.next_power_of_2(heads)), lanes, cells


@unspecialised_jit
def scan(
    x: tl.tensor, x_stride: tl.int64, x_head_stride: tl.int64, dt: tl.tensor, dt_stride: tl.int64,
    a: tl.tensor, b: tl.tensor, b_stride: tl.int64, b_group_stride: tl.int64,
    c: tl.tensor, c_stride: tl.int64, c_group_stride: tl.int64, dt_bias: tl.tensor, skip: tl.tensor,
    gate: tl.tensor, gate_stride: tl.int64, gate_head_stride: tl.int64,
    has_bias: tl.int32, has_skip: tl.int32, has_gate: tl.int32,
    out: tl.tensor, out_stride: tl.int64, out_head_stride: tl.int64,
    state: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, lane_stride: tl.int64,
    slots: tl.tensor, slots_stride: tl.int64, query_start: tl.tensor, has_state: tl.tensor,
    num_accepted: tl.tensor, heads: tl.int32, group_size: tl.int32, head_size: tl.int32,
    size: tl.int32, HEADS: tl.constexpr, LANES: tl.constexpr, CELLS: tl.constexpr,
    ALIGNED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds [HEADS, LANES, CELLS] of one sequence's state."""
    take_turn(OVERLAP)
    seq, head_block, lane_block = place_in_grid(tl.cdiv(heads, HEADS), tl.cdiv(head_size, LANES))
    first, end = tl.load(query_start + seq), tl.load(query_start + seq + 1)
    slots += seq * slots_stride
    if (tl.load(slots) < 0) | (first == end):
        return
    # Heads and lanes past the end repeat the last one, so only stores need their mask.
    heads_here = head_block * HEADS + tl.arange(0, HEADS)[:, None, None]
    lanes_here = lane_block * LANES + tl.arange(0, LANES)[None, :, None]
    head, lane = tl.minimum(heads_here, heads - 1), tl.minimum(lanes_here, head_size - 1)
    cell = tl.arange(0, CELLS)[None, None, :]
    live, real = (heads_here < heads) & (lanes_here < head_size), cell < in_eights(size, ALIGNED)
    x, dt = x + head * x_head_stride + lane, dt + head
    b += head // group_size * b_group_stride + cell
    c += head // group_size * c_group_stride + cell
    out += head * out_head_stride + lane
    state += head * head_stride + lane * lane_stride + cell

    slot = tl.load(slots if num_accepted is None else slots + tl.load(num_accepted + seq) - 1)
    known = live & real if has_state is None else live & real & (tl.load(has_state + seq) != 0)
    s = tl.load(moved(state, slot * slot_stride, ALIGNED), known, other=0.0).to(tl.float32)
    tl.debug_barrier()  # every thread has read the slot before any writes it
    rate = tl.load(a + head)
    shift = tl.load(dt_bias + head, has_bias != 0, other=0.0)
    direct = tl.load(skip + head, has_skip != 0, other=0.0)
    for row in tl.range(first, end, num_stages=3):
        d = softplus(tl.load(dt + row * dt_stride).to(tl.float32) + shift)
        value = tl.load(x + row * x_stride).to(tl.float32)
        key = tl.load(moved(b, row * b_stride, ALIGNED), real, other=0.0).to(tl.float32)
        query = tl.load(moved(c, row * c_stride, ALIGNED), real, other=0.0).to(tl.float32)
        s = tl.fma(s, tl.exp(rate * d), d * value * key)
        y = tl.sum(s * query, 2, keep_dims=True) + direct * value
        if has_gate != 0:
            z = tl.load(gate + row * gate_stride + head * gate_head_stride + lane).to(tl.float32)
            y *= z * tl.sigmoid(z)
        tl.store(out + row * out_stride, y, live)
        if num_accepted is not None:
            draft = tl.load(slots + row - first)
            tl.store(moved(state, draft * slot_stride, ALIGNED), s, live & real)
    if num_accepted is None:
        tl.store(moved(state, slot * slot_stride, ALIGNED), s, live & real)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
