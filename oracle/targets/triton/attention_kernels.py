"""The device side of paged attention.

A row is one head of one query. The heads that share a KV head are consecutive rows of a tile, so
a group of any size reads its keys once and fills the tensor cores. Over the keys seen so far, with
logits z, each row carries the state

    peak = max z        mass = sum exp(z - peak)        total = sum exp(z - peak) v

Strides are 64-bit, which makes every offset so.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from oracle.targets.triton.common import load_rows, store_rows, unspecialised_jit

NOTHING = tl.constexpr(float("-inf"))  # the logit of a hidden key, and the peak of no keys


@unspecialised_jit
def attend(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k_cache: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    v_cache: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    block_table: tl.tensor, table_stride: tl.int64,
    seq_lens: tl.tensor, query_start: tl.tensor, num_seqs: tl.int32,
    scale: tl.float32, causal: tl.int32, window: tl.int32,
    softcap: tl.tensor, alibi_slopes: tl.tensor,  # None for off
    totals: tl.tensor, peaks: tl.tensor, masses: tl.tensor,  # None if the keys are not split
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_token_stride: tl.int64, lse_head_stride: tl.int64,
    sinks: tl.tensor, v_scale: tl.float32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
    PAGE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from one tile of rows, for one KV head, to one split of the keys."""
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    seq = find_sequence(query_start, num_seqs, tile, GROUP, ROWS)
    first_token = tl.load(query_start + seq)
    queries = tl.load(query_start + seq + 1) - first_token
    first_row = (tile - first_tile(first_token, seq, GROUP, ROWS)) * ROWS
    if first_row >= queries * GROUP:
        return

    row = first_row + tl.arange(0, ROWS)
    live = row < queries * GROUP
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    query = load_rows(q + token * q_token_stride + head * q_head_stride, live, HEAD, LANES, ALIGNED)
    if alibi_slopes is not None:
        slope = tl.load(alibi_slopes + head)

    # A row sees the keys oldest..newest. Keys that no row sees may hold NaN, and are never loaded.
    seq_len = tl.load(seq_lens + seq)
    position = seq_len - queries + row // GROUP
    oldest = position - window + 1
    newest = tl.where(causal != 0, tl.minimum(position, seq_len - 1), seq_len - 1)
    begin, end = split_range(tl.maximum(tl.min(oldest), 0), tl.max(newest) + 1, KEYS)

    pages = block_table + seq * table_stride
    k_cache += kv_head * k_head_stride
    v_cache += kv_head * v_head_stride
    peak = tl.full([ROWS], NOTHING, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, LANES], tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        used = key < end
        page, slot = tl.load(pages + key // PAGE, used, other=0), key % PAGE
        k_starts = k_cache + page * k_page_stride + slot * k_row_stride
        v_starts = v_cache + page * v_page_stride + slot * v_row_stride
        # 8-bit codes are exact in the query's dtype. Their scales are applied in float32.
        k = load_rows(k_starts, used, HEAD, LANES, ALIGNED).to(query.dtype)
        v = load_rows(v_starts, used, HEAD, LANES, ALIGNED).to(query.dtype)

        z = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if softcap is not None:
            z = softcap * libdevice.tanh(z / softcap)
        if alibi_slopes is not None:
            z += slope[:, None] * (key[None, :] - position[:, None])
        visible = (oldest[:, None] <= key[None, :]) & (key[None, :] <= newest[:, None])
        z = tl.where(visible, z, NOTHING)

        new_peak = tl.maximum(peak, tl.max(z, 1))
        base = finite(new_peak)
        weights, decay = tl.exp(z - base[:, None]), tl.exp(peak - base)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")

    if totals is None:
        finish(
            total, peak, mass, head, live, sinks, v_scale,
            out + token * out_token_stride + head * out_head_stride,
            lse + token * lse_token_stride + head * lse_head_stride,
            HEAD, ALIGNED,
        )  # fmt: skip
    else:
        q_heads = tl.num_programs(1) * GROUP
        state = (token.to(tl.int64) * q_heads + head) * tl.num_programs(2) + split
        store_rows(totals + state * LANES, live, total, LANES, ALIGNED)
        tl.store(peaks + state, peak, live)
        tl.store(masses + state, mass, live)


@unspecialised_jit
def merge_splits(
    totals: tl.tensor, peaks: tl.tensor, masses: tl.tensor, q_heads: tl.int32, splits: tl.int32,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_token_stride: tl.int64, lse_head_stride: tl.int64,
    sinks: tl.tensor, v_scale: tl.float32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program joins the states that the splits left for some heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = head < q_heads
    split = tl.arange(0, SPLITS)[None, :]
    state = (token * q_heads + head[:, None]) * splits + split  # [ROWS, SPLITS]
    written = live[:, None] & (split < splits)

    own_peak = tl.load(peaks + state, written, other=NOTHING)
    peak = tl.max(own_peak, 1)
    decay = tl.exp(own_peak - finite(peak)[:, None])
    mass = tl.sum(decay * tl.load(masses + state, written, other=0.0), 1)
    starts = totals + state * LANES
    if ALIGNED:
        starts = tl.multiple_of(starts, [16, 16])
    lane = tl.arange(0, LANES)[None, None, :]
    own_total = tl.load(starts[:, :, None] + lane, written[:, :, None], other=0.0)
    finish(
        tl.sum(decay[:, :, None] * own_total, 1), peak, mass, head, live, sinks, v_scale,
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
        sink = tl.load(sinks + head, live, other=NOTHING)
        base = finite(tl.maximum(peak, sink))
        decay = tl.exp(peak - base)
        peak, mass = base, mass * decay + tl.exp(sink - base)
    share = tl.where(mass == 0, 0.0, decay / mass)
    store_rows(out_starts, live, total * share[:, None] * v_scale, HEAD, ALIGNED)
    tl.store(lse_pointers, peak + tl.log(mass), live)


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from logits: a row that has seen no key must not compute -inf - -inf."""
    return tl.where(peak == NOTHING, 0.0, peak)


@triton.jit
def first_tile(
    first_token: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Where a sequence's tiles begin. Adding `seq` leaves room for each earlier one's last tile."""
    return first_token * GROUP // ROWS + seq


@triton.jit
def find_sequence(
    query_start: tl.tensor, num_seqs: tl.tensor, tile: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last sequence that begins at or before `tile`, by bisection."""
    low, high = 0, num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        if first_tile(tl.load(query_start + middle), middle, GROUP, ROWS) <= tile:
            low = middle
        else:
            high = middle
    return low


@triton.jit
def split_range(
    begin: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the keys begin..end - 1, in whole steps. It may be empty."""
    share = tl.cdiv(tl.maximum(end - begin, 0), tl.num_programs(2) * KEYS) * KEYS
    begin += tl.program_id(2) * share
    return begin, tl.minimum(begin + share, end)
