"""The causal convolution of a ragged batch, whose sequences keep their last inputs in a pool."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import (
    DTYPES,
    INTERPRETER,
    ROW_PROMISES,
    WEIGHT_DTYPES,
    chip_of,
    require_shapes,
    unspecialised_jit,
)

PROMISES = (*ROW_PROMISES, "chunk_invariant")
_ROWS = 8  # of one step of a prefill. Only the first step reaches back into the state
_MOST_SPLITS = 64


@kernel(
    "causal_conv", dtypes=DTYPES, weight_dtypes=WEIGHT_DTYPES, padding_slot=-1, promises=PROMISES
)
def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor,
    has_state: Tensor | None = None, bias: Tensor | None = None, silu: bool = False, *, out: Tensor,
) -> None:  # fmt: skip
    """Fill `out`, and leave each sequence's last inputs in its slot. A slot of -1 is padding."""
    _launch(x, weight, state, state_slots, query_start, has_state, None, bias, silu, out)


@kernel("causal_conv", dtypes=DTYPES, padding_slot=-1, promises=ROW_PROMISES)
def causal_conv_drafts(
    x: Tensor, weight: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor,
    num_accepted: Tensor, bias: Tensor | None = None, silu: bool = False, *, out: Tensor,
) -> None:  # fmt: skip
    """The same from the last accepted draft on. The slot keeps the inputs of all new drafts."""
    _launch(x, weight, state, state_slots, query_start, None, num_accepted, bias, silu, out)


def _launch(
    x: Tensor, weight: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor,
    has_state: Tensor | None, num_accepted: Tensor | None, bias: Tensor | None, silu: bool,
    out: Tensor,
) -> None:  # fmt: skip
    require_shapes(x=(x, (-1, -1)), state_slots=(state_slots, (-1,)))
    (tokens, channels), seqs = x.shape, len(state_slots)
    require_shapes(
        out=(out, x.shape), weight=(weight, (channels, -1)), bias=(bias, (channels,)),
        query_start=(query_start, (seqs + 1,)), has_state=(has_state, (seqs,)),
        num_accepted=(num_accepted, (seqs,)),
    )  # fmt: skip
    width, drafts = weight.shape[1], num_accepted is not None
    if not 2 <= width <= _ROWS:
        raise UsageError(f"weight must have 2 to {_ROWS} columns, not {width}")
    if state.dim() != 3 or state.shape[1] != channels or state.shape[2] < width - 1:
        wanted = f"[any, {channels}, {width - 1} or more]"
        raise UsageError(f"state must have shape {wanted}, not {list(state.shape)}")
    chip = chip_of(x.device)
    columns = triton.next_power_of_2(state.shape[2] if drafts else width - 1)
    lanes = max(chip.tile_elements // max(_ROWS, columns), 1)
    if chip is INTERPRETER:  # it pays for masked lanes, and a GPU for each further compilation
        lanes = min(lanes, triton.next_power_of_2(channels))
    splits = min(tokens // max(seqs, 1) // (8 * _ROWS) + 1, _MOST_SPLITS)
    convolve[seqs, triton.cdiv(channels, lanes), splits](
        x, x.stride(0), weight, weight.stride(0), x if bias is None else bias,
        state, *state.stride(), state_slots, query_start, has_state, num_accepted,
        out, out.stride(0), channels, int(bias is not None), int(silu),
        WIDTH=width, ROWS=1 if tokens <= seqs else _ROWS, COLUMNS=columns, LANES=lanes,
    )  # fmt: skip


@unspecialised_jit
def convolve(
    x: tl.tensor, x_stride: tl.int64, weight: tl.tensor, weight_stride: tl.int64, bias: tl.tensor,
    state: tl.tensor, slot_stride: tl.int64, channel_stride: tl.int64, column_stride: tl.int64,
    state_slots: tl.tensor, query_start: tl.tensor, has_state: tl.tensor, num_accepted: tl.tensor,
    out: tl.tensor, out_stride: tl.int64, channels: tl.int32, has_bias: tl.int32, silu: tl.int32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """The splits of a sequence take its steps in turn. Split 0 alone reads and writes the slot."""
    seq, split = tl.program_id(0), tl.program_id(2)
    slot, first = tl.load(state_slots + seq), tl.load(query_start + seq)
    length = tl.where(slot < 0, 0, tl.load(query_start + seq + 1) - first)
    channel = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    live = channel < channels
    known = live if has_state is None else live & (tl.load(has_state + seq) != 0)
    x += first * x_stride + channel
    state += slot * slot_stride + channel * channel_stride
    # Token -1 is the last that the slot holds or, after drafts, the last that was accepted.
    accepted = 1 if num_accepted is None else tl.load(num_accepted + seq)
    past = state + (WIDTH - 2 + accepted) * column_stride
    shift = tl.load(bias + channel, live & (has_bias != 0), other=0.0).to(tl.float32)

    for step in range(split * ROWS, length, tl.num_programs(2) * ROWS):
        token = step + tl.arange(0, ROWS)[:, None]
        y = tl.broadcast_to(shift, (ROWS, LANES))
        for tap in tl.static_range(WIDTH):
            at = token + (tap + 1 - WIDTH)
            h = inputs(at, token < length, x, x_stride, live, past, column_stride, known)
            factor = tl.load(weight + channel * weight_stride + tap, live, other=0.0)
            y = tl.fma(h.to(tl.float32), factor.to(tl.float32), y)
        if silu != 0:
            y *= tl.sigmoid(y)
        tl.store(out + (first + token) * out_stride + channel, y, live & (token < length))

    if (split == 0) & (length > 0):
        count = WIDTH - 1 if num_accepted is None else WIDTH - 2 + length
        column = tl.arange(0, COLUMNS)[:, None]
        at = length - count + column
        kept = inputs(at, column < count, x, x_stride, live, past, column_stride, known)
        tl.debug_barrier()  # every thread has read the old columns
        tl.store(state + column * column_stride, kept, live & (column < count))


@triton.jit
def inputs(
    token: tl.tensor, wanted: tl.tensor, x: tl.tensor, x_stride: tl.tensor, live: tl.tensor,
    past: tl.tensor, column_stride: tl.tensor, known: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A sequence's inputs at these tokens. Those before token 0 come from its state, or are 0."""
    is_new = token >= 0
    new = tl.load(x + token * x_stride, wanted & is_new & live, other=0.0)
    old = tl.load(past + token * column_stride, wanted & ~is_new & known, other=0.0)
    return tl.where(is_new, new, old)
