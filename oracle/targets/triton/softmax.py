"""The state of a softmax that has seen some keys, and how states become results.

With logits z in base 2, each row (one head of one query) carries

    peak = max z        mass = sum 2^(z - peak)        total = sum 2^(z - peak) v
"""

import math

import triton
import triton.language as tl

from oracle.targets.triton.common import moved, rows_of, store_rows, take_turn, unspecialised_jit

NOTHING = tl.constexpr(-math.inf)  # the logit of a hidden key, and the peak of no keys
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def absorb(
    z: tl.tensor, unit: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in the logits z * unit: their weights, the old total's decay, the new peak and mass."""
    new_peak = tl.maximum(peak, tl.max(z, 1) * unit)
    base = finite(new_peak)
    weights, decay = tl.exp2(z * unit - base[:, None]), tl.exp2(peak - base)
    return weights, decay, new_peak, mass * decay + tl.sum(weights, 1)


@unspecialised_jit
def merge_splits(
    totals: tl.tensor, peaks: tl.tensor, masses: tl.tensor, splits: tl.int32,
    query_start: tl.tensor, num_seqs: tl.int32,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_token_stride: tl.int64, lse_head_stride: tl.int64,
    sinks: tl.tensor, v_scale: tl.float32, tokens: tl.int32, q_heads: tl.int32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program joins the states that the splits left for a tile of rows."""
    take_turn(OVERLAP)
    token, head, live = rows_of(tl.program_id(0), tokens, q_heads, ROWS)
    real = live & (token < tl.load(query_start + num_seqs))  # the others are padding
    split = tl.arange(0, SPLITS)[None, :]
    state = (token * q_heads + head)[:, None] * splits + split
    exists = live[:, None] & (split < splits)

    own_peak = tl.load(peaks + state, exists, other=NOTHING)
    own_mass = tl.load(masses + state, exists, other=0.0)
    pointers = moved(totals + state[:, :, None] * LANES, tl.arange(0, LANES), ALIGNED)
    own_total = tl.load(pointers, exists[:, :, None], other=0.0)
    peak = tl.max(own_peak, 1)
    decay = tl.exp2(own_peak - finite(peak)[:, None])
    finish(
        tl.sum(decay[:, :, None] * own_total, 1), peak, tl.sum(decay * own_mass, 1),
        head, real, sinks, v_scale,
        out + token * out_token_stride + head * out_head_stride,
        lse + token * lse_token_stride + head * lse_head_stride,
        HEAD, ALIGNED,
    )  # fmt: skip


@triton.jit
def finish(
    total: tl.tensor, peak: tl.tensor, mass: tl.tensor, head: tl.tensor, live: tl.tensor,
    sinks: tl.tensor, v_scale: tl.tensor, out_starts: tl.tensor, lse_pointers: tl.tensor,
    HEAD: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Store the result of a state over all keys. The sink joins only here, so it counts once."""
    decay = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head, live, other=NOTHING) * LOG2_E
        base = finite(tl.maximum(peak, sink))
        decay = tl.exp2(peak - base)
        peak, mass = base, mass * decay + tl.exp2(sink - base)
    share = tl.where(mass == 0, 0.0, decay / mass)
    store_rows(out_starts, live, total * share[:, None] * v_scale, HEAD, ALIGNED)
    tl.store(lse_pointers, peak * LN_2 + tl.log(mass), live)


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from logits: a row that has seen no key must not compute -inf - -inf."""
    return tl.where(peak == NOTHING, 0.0, peak)
