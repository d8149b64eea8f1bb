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
    in_eights,
    is_aligned,
    moved,
    overlapping,
    require_shapes,
    take_turn,
    unspecialised_jit,
)
from oracle.targets.triton.softmax import LOG2_E

PROMISES = (*ROW_PROMISES, "chunk_invariant")
_ROWS, _STEPS = 8, 16  # tokens in a step of a prefill, and steps for one program
_MOST_SPLITS, _MOST_WIDTH = 64, 8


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
    width = weight.shape[1]
    if not 2 <= width <= _MOST_WIDTH:
        raise UsageError(f"weight must have 2 to {_MOST_WIDTH} columns, not {width}")
    if state.dim() != 3 or state.shape[1] != channels or state.shape[2] < width - 1:
        wanted = f"[any, {channels}, {width - 1} or more]"
        raise UsageError(f"state must have shape {wanted}, not {list(state.shape)}")
    chip, prefill = chip_of(x.device), tokens > seqs
    lanes = chip.tile_elements // _ROWS
    if chip is INTERPRETER:  # it pays for masked lanes, and a GPU for each further compilation
        lanes = min(lanes, triton.next_power_of_2(channels))
    splits = min(tokens // max(seqs, 1) // (_STEPS * _ROWS) + 1, _MOST_SPLITS)
    convolve[seqs * triton.cdiv(channels, lanes), splits](
        x, x.stride(0), weight, weight.stride(0), x if bias is None else bias,
        state, *state.stride(), state_slots, query_start, has_state, num_accepted,
        out, out.stride(0), channels, int(bias is not None), int(silu),
        WIDTH=width, ROWS=_ROWS if prefill else 1, LANES=lanes, STAGES=3 if prefill else 1,
        ALIGNED=prefill and channels % 8 == 0 and is_aligned(x, out), **overlapping(x.device),
    )  # fmt: skip


@unspecialised_jit
def convolve(
    x: tl.tensor, x_stride: tl.int64, weight: tl.tensor, weight_stride: tl.int64, bias: tl.tensor,
    state: tl.tensor, slot_stride: tl.int64, channel_stride: tl.int64, column_stride: tl.int64,
    state_slots: tl.tensor, query_start: tl.tensor, has_state: tl.tensor, num_accepted: tl.tensor,
    out: tl.tensor, out_stride: tl.int64, channels: tl.int32, has_bias: tl.int32, silu: tl.int32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    ALIGNED: tl.constexpr, OVERLAP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The splits of a sequence take its steps in turn. Split 0 alone reads and writes the slot."""
    take_turn(OVERLAP)
    blocks, split = tl.cdiv(channels, LANES), tl.program_id(1)
    seq = tl.program_id(0) // blocks
    channel = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)[None, :]
    live = channel < in_eights(channels, ALIGNED)
    slot, first = tl.load(state_slots + seq), tl.load(query_start + seq)
    length = tl.where(slot < 0, 0, tl.load(query_start + seq + 1) - first)
    known = live if has_state is None else live & (tl.load(has_state + seq) != 0)
    x += first * x_stride + channel
    out += first * out_stride + channel
    state += slot * slot_stride + channel * channel_stride
    # After drafts, the last inputs are those up to the last draft that was accepted.
    accepted = 1 if num_accepted is None else tl.load(num_accepted + seq)
    shift = tl.load(bias + channel, live & (has_bias != 0), other=0.0)
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * weight_stride + tap, live, other=0.0),)

    if (split == 0) & (length > 0):
        # The first tokens reach back into the state. They go one by one, through a sliding window.
        new = tl.load(x, live)
        window: tl.tuple = ()
        for tap in tl.static_range(WIDTH - 1):
            window += (tl.load(state + (accepted - 1 + tap) * column_stride, known, other=0.0),)
        kept = window
        for early in range(min(length, WIDTH - 1)):
            window += (new,)
            tl.store(out + early * out_stride, convolved(window, taps, shift, silu), live)
            window = window[1:]
            new = tl.load(x + (early + 1) * x_stride, live & (early + 1 < length))

        tl.debug_barrier()  # every thread has read the old columns
        if num_accepted is None:
            for tap in tl.static_range(WIDTH - 1):
                column = window[tap]
                if length >= WIDTH:
                    column = tl.load(x + (length + 1 - WIDTH + tap) * x_stride, live)
                tl.store(state + tap * column_stride, column, live)
        else:
            for tap in tl.static_range(WIDTH - 2):
                tl.store(state + tap * column_stride, kept[tap + 1], live)
            for draft in range(length):
                column = tl.load(x + draft * x_stride, live)
                tl.store(state + (WIDTH - 2 + draft) * column_stride, column, live)

    row = tl.arange(0, ROWS)[:, None]
    sources, targets = x + row * x_stride, out + row * out_stride
    begin, stride = WIDTH - 1 + split * ROWS, tl.num_programs(1) * ROWS
    for step in tl.range(begin, length, stride, num_stages=STAGES):
        wanted = live & (row < length - step)
        tiles: tl.tuple = ()
        for back in tl.static_range(WIDTH - 1, -1, -1):
            tiles += (tl.load(moved(sources, (step - back) * x_stride, ALIGNED), wanted),)
        y = convolved(tiles, taps, shift, silu)
        tl.store(moved(targets, step * out_stride, ALIGNED), y, wanted)


@triton.jit
def convolved(inputs: tl.tuple, taps: tl.tuple, shift: tl.tensor, silu: tl.tensor) -> tl.tensor:
    """The result for the last of the inputs."""
    y = tl.broadcast_to(shift.to(tl.float32), inputs[0].shape)
    for tap in tl.static_range(len(taps)):
        y = tl.fma(inputs[tap].to(tl.float32), taps[tap].to(tl.float32), y)
    if silu != 0:
        y /= 1 + tl.exp2(-LOG2_E * y)
    return y
