"""The device side of paged attention.

A row is one head of one query. The heads that share a KV head are consecutive rows of a tile, so
a group of any size reads its keys once and fills the tensor cores. Every offset has 64 bits.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from oracle.targets.triton.common import load_rows, store_rows, take_turn, unspecialised_jit
from oracle.targets.triton.softmax import LOG2_E, NOTHING, absorb, finish

PROBES = tl.constexpr(256)  # the sequences that one step of the search looks at


@unspecialised_jit
def attend(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k_cache: tl.tensor, k_page_bytes: tl.tensor, k_row_stride: tl.int64, k_head_stride: tl.int64,
    v_cache: tl.tensor, v_page_bytes: tl.tensor, v_row_stride: tl.int64, v_head_stride: tl.int64,
    block_table: tl.tensor, table_stride: tl.int64, seq_lens: tl.tensor, kv_heads: tl.int32,
    scale: tl.float32, causal: tl.int32, window: tl.int32,
    softcap: tl.tensor, alibi_slopes: tl.tensor,  # None for off, as are all of the next two lines
    spans: tl.tensor, span_count: tl.tensor, window_cuts_spans: tl.tensor,
    chunk_size: tl.tensor, lookback: tl.tensor, mask: tl.tensor, mask_start: tl.tensor,
    totals: tl.tensor, peaks: tl.tensor, masses: tl.tensor, splits: tl.int32,
    query_start: tl.tensor, num_seqs: tl.int32,
    out: tl.tensor, out_token_stride: tl.int64, out_head_stride: tl.int64,
    lse: tl.tensor, lse_token_stride: tl.int64, lse_head_stride: tl.int64,
    sinks: tl.tensor, v_scale: tl.float32,
    HEAD: tl.constexpr, LANES: tl.constexpr, ALIGNED: tl.constexpr,
    TAIL: tl.constexpr, TAIL_LANES: tl.constexpr,  # a key has TAIL more lanes than a value
    LATENT: tl.constexpr,  # MLA: the value is the key's first lanes
    PAGE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr,
    KEYS: tl.constexpr, OVERLAP: tl.constexpr,
    SCALE_LATE: tl.constexpr,  # logits are a positive multiple of q.k, which `absorb` can apply
) -> None:  # fmt: skip
    """One program attends from one tile of rows, for one KV head, to one split of the keys."""
    take_turn(OVERLAP)
    # Late queries see the most keys, so they start first. Neighbours read the same pages.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // kv_heads, program % kv_heads
    seq = find_sequence(query_start, num_seqs, tile, GROUP, ROWS, SLACK)
    first_token, seq_len = tl.load(query_start + seq), tl.load(seq_lens + seq)
    queries = tl.load(query_start + seq + 1) - first_token
    first_row = (tile - first_tile(first_token, seq, GROUP, ROWS, SLACK)) * ROWS
    if first_row >= queries * GROUP:
        return

    # A query at position p sees the keys p - window + 1 to p + ahead, unless spans or chunks move
    # those ends. Keys that no row of the tile sees may hold NaN, and never reach a sum.
    past, ahead = seq_len - queries, tl.where(causal != 0, 0, queries)
    first_position = past + first_row // GROUP
    last_position = past + tl.minimum((first_row + ROWS - 1) // GROUP, queries - 1)
    oldest = tl.maximum(first_position - window + 1, 0)
    begin, end = split_range(oldest, tl.minimum(last_position + ahead + 1, seq_len), splits, KEYS)
    all_see = tl.minimum(first_position + ahead + 1, end)  # a step below this needs no mask

    row = first_row + tl.arange(0, ROWS)
    live, position = row < queries * GROUP, past + row // GROUP
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    MOVED: tl.constexpr = spans is not None or chunk_size is not None
    if MOVED:
        own_first, own_stop = moved_ends(
            position, window, seq, seq_len,
            spans, span_count, window_cuts_spans, chunk_size, lookback,
        )  # fmt: skip
        oldest, newest = extremes(own_first, own_stop, live)
        begin, end = split_range(oldest, newest, splits, KEYS)
        own_stop = tl.minimum(own_stop, end)
        all_see, all_see_from = extremes(own_stop, own_first, live)
    if mask is not None:
        mask_rows = mask + tl.load(mask_start + seq) + (row // GROUP).to(tl.int64) * seq_len
    DTYPE: tl.constexpr = out.dtype.element_ty
    q_starts = q + token * q_token_stride + head * q_head_stride
    query = widened(load_rows(q_starts, live, HEAD, LANES, ALIGNED), DTYPE)
    if TAIL:
        query_tail = widened(load_rows(q_starts + HEAD, live, TAIL, TAIL_LANES, ALIGNED), DTYPE)
    slope = None if alibi_slopes is None else tl.load(alibi_slopes + head)

    pages = block_table + seq * table_stride
    k_cache += kv_head * k_head_stride
    v_cache += kv_head * v_head_stride
    peak = tl.full([ROWS], NOTHING, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, LANES], tl.float32)
    coming = pages_of(pages, begin, end, PAGE, KEYS)
    for start in range(begin, end, KEYS):
        # Page ids are fetched a step ahead, so that they take no stage of the pipeline.
        page, coming = coming, pages_of(pages, start + KEYS, end, PAGE, KEYS)
        key = start + tl.arange(0, KEYS)
        used, slot = between(key, oldest, end), places_of(start, PAGE, KEYS) % PAGE
        k_starts = in_page(k_cache + slot * k_row_stride, page, k_page_bytes)
        v_starts = in_page(v_cache + slot * v_row_stride, page, v_page_bytes)

        k = widened(load_rows(k_starts, used, HEAD, LANES, ALIGNED), DTYPE)
        z = tl.dot(query, tl.trans(k), input_precision="ieee")
        if TAIL:
            k_tail = widened(load_rows(k_starts + HEAD, used, TAIL, TAIL_LANES, ALIGNED), DTYPE)
            z = tl.dot(query_tail, tl.trans(k_tail), z, input_precision="ieee")
        if not SCALE_LATE:
            z = logits(z * scale, softcap, slope, key[None, :] - position[:, None])
        unit = scale * LOG2_E if SCALE_LATE else LOG2_E
        if mask is not None:
            shown = tl.load(mask_rows[:, None] + key, live[:, None] & used[None, :], other=0)
            z, used = tl.where(shown != 0, z, NOTHING), tl.max(shown, 0) != 0
        elif MOVED:
            if start < all_see_from or start + KEYS > all_see:
                seen = between(key[None, :], own_first[:, None], own_stop[:, None])
                z = tl.where(seen, z, NOTHING)
        elif start <= last_position - window or start + KEYS > all_see:
            first, stop = position - window + 1, tl.minimum(position + ahead + 1, end)
            z = tl.where(between(key[None, :], first[:, None], stop[:, None]), z, NOTHING)

        weights, decay, peak, mass = absorb(z, unit, peak, mass)
        v = k if LATENT else widened(load_rows(v_starts, used, HEAD, LANES, ALIGNED), DTYPE)
        total = tl.dot(weights.to(DTYPE), v, total * decay[:, None], input_precision="ieee")

    if splits == 1:
        finish(
            total, peak, mass, head, live, sinks, v_scale,
            out + token * out_token_stride + head * out_head_stride,
            lse + token * lse_token_stride + head * lse_head_stride,
            HEAD, ALIGNED,
        )  # fmt: skip
    else:
        state = (token.to(tl.int64) * kv_heads * GROUP + head) * splits + tl.program_id(1)
        store_rows(totals + state * LANES, live, total, LANES, ALIGNED)
        tl.store(peaks + state, peak, live)
        tl.store(masses + state, mass, live)


@triton.jit
def places_of(start: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """A step's keys, counted from its first page. If pages divide a step, that is a constant."""
    return tl.arange(0, KEYS) + (0 if KEYS % PAGE == 0 else start % PAGE)


@triton.jit
def pages_of(
    pages: tl.tensor, start: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """The page of each key of the step from `start` on, or 0 for a page that lies past `end`."""
    first, index = start // PAGE, places_of(start, PAGE, KEYS) // PAGE
    return tl.load(pages + first + index, index < tl.cdiv(end, PAGE) - first, other=0)


@triton.jit
def moved_ends(
    position: tl.tensor, window: tl.tensor, seq: tl.tensor, seq_len: tl.tensor,
    spans: tl.tensor, span_count: tl.tensor, window_cuts_spans: tl.tensor,
    chunk_size: tl.tensor, lookback: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row sees the keys first..stop - 1. A span holds its query, so it leaves no gap."""
    first, stop = position - window + 1, position + 1
    if chunk_size is not None:
        first = (position // chunk_size - lookback) * chunk_size
    if spans is not None:
        for span in range(seq * span_count, (seq + 1) * span_count):
            low, high = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
            inside = (low <= position) & (position <= high)
            first = tl.where(inside & (window_cuts_spans == 0), tl.minimum(first, low), first)
            stop = tl.where(inside, tl.maximum(stop, tl.minimum(high, seq_len - 1) + 1), stop)
    return tl.maximum(first, 0), stop


@triton.jit
def extremes(low: tl.tensor, high: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The least of `low` and the greatest of `high`, over the live rows."""
    return tl.min(tl.where(live, low, 2**31 - 1)), tl.max(tl.where(live, high, 0))


@triton.jit
def logits(z: tl.tensor, softcap: tl.tensor, slope: tl.tensor, distance: tl.tensor) -> tl.tensor:
    if softcap is not None:
        z = softcap * libdevice.tanh(z / softcap)
    if slope is not None:
        z += slope[:, None] * distance
    return z


@triton.jit
def between(x: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """first <= x < stop. Unsigned, that takes one comparison."""
    return (x - first).to(tl.uint32) < tl.maximum(stop - first, 0).to(tl.uint32)


@triton.jit
def in_page(rows: tl.tensor, page: tl.tensor, page_bytes: tl.tensor) -> tl.tensor:
    """The rows of page 0, moved to `page`. With unsigned 32-bit factors that is one instruction."""
    if page_bytes.dtype == tl.int32:
        page_bytes = page_bytes.to(tl.uint32)
    offset = page.to(tl.uint32).to(tl.int64) * page_bytes.to(tl.int64)
    return (rows.to(tl.pointer_type(tl.int8)) + offset).to(rows.dtype)


@triton.jit
def widened(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """8-bit codes are exact in every wider type. Their scales are applied in float32."""
    if x.dtype.is_fp8() and DTYPE.is_bf16():
        x = x.to(tl.float32)  # the direct conversion is slower
    return x.to(DTYPE)


@triton.jit
def first_tile(
    first_token: tl.tensor, seq: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a sequence's tiles begin. Each earlier one may leave SLACK rows of its last unused."""
    return (first_token * GROUP + seq * SLACK) // ROWS


@triton.jit
def find_sequence(
    query_start: tl.tensor, num_seqs: tl.tensor, tile: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, SLACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last sequence that begins at or before `tile`. A step costs one trip to memory."""
    low, count = 0, num_seqs
    while count > 1:
        count = tl.cdiv(count, PROBES)
        seq = low + count * tl.arange(0, PROBES)
        first_token = tl.load(query_start + seq, seq < num_seqs, other=0)
        begun = (seq < num_seqs) & (first_tile(first_token, seq, GROUP, ROWS, SLACK) <= tile)
        low = tl.max(tl.where(begun, seq, low))
    return low


@triton.jit
def split_range(
    begin: tl.tensor, end: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the keys begin..end - 1, from a multiple of KEYS. It may be empty."""
    first, split = begin // KEYS, tl.program_id(1)
    steps = tl.cdiv(end, KEYS) - first
    stop = (first + steps * (split + 1) // splits) * KEYS
    return (first + steps * split // splits) * KEYS, tl.minimum(stop, end)
