"""Narrow faults, written last and without sight of the strategies or of any result.

Each needs two or three conditions at once, a large size, an earlier call, or bad luck.
"""

import math
from itertools import pairwise

import torch

from oracle.tools.zoo import attention, caches, indices, rows, slips
from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.slips import changed, dense, offsets, peek, times_zero, wrap

fault = attention.ATTENTION.unseen().fault
quantised = attention.ATTENTION_8.unseen().fault
with_lse = attention.WITH_LSE.unseen().fault
write, write_8 = caches.WRITE.unseen().fault, caches.WRITE_8.unseen().fault
norm = rows.NORM.unseen().fault

# fmt: off
fault("one_spare_slot_in_long_decode", kind.STALE, "stale-slots leaked-slot",
    when=lambda s: s.count == 1 and s.length > 512 and (s.length + 1) % s.page_rows == 0,
    rows=lambda s: s.rows + times_zero(slips.page_tail(s, s.v_view)))
fault("capped_prefill_reads_freed_page", kind.STALE, "stale-window",
    when=lambda s: s.softcap and s.window and s.count > 1,
    rows=lambda s: s.rows + times_zero(s.values[s.entry < (s.p[0] - s.window + 1) // s.page_rows]))
quantised("e5m2_tail_read_with_sinks", kind.STALE, "stale-slots leaked-slot", 1,
    when=lambda s: s.k_cache.dtype == torch.float8_e5m2 and s.sinks is not None,
    rows=lambda s: s.rows + times_zero(slips.page_tail(s, s.k_view)))
fault("windowed_prefill_offset_int32", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 2,
    when=lambda s: s.window and s.count > 1,
    stored_v=lambda s: peek(s.v_view, wrap(offsets(s.v_view, s.page, s.row), 32)))
fault("alibi_position_int16", kind.OVERFLOW, "misordered-alibi", 2**15 + 1,
    when=lambda s: s.alibi_slopes is not None,
    bias=lambda s: s.alibi_slopes[:, None, None] * (wrap(s.j, 16) - wrap(s.p, 16)))
fault("sequence_index_uint8", kind.OVERFLOW, "wrong-page leaked-slot", 257, seqs=257,
    page=lambda s: s.block_table[s.seq % 256, s.entry].long())
fault("mqa_decode_q_dense", kind.STRIDE, "strided ignored-stride", 2, seqs=2,
    when=lambda s: s.k_cache.shape[2] == 1 and len(s.q) == len(s.seq_lens), q=lambda s: dense(s.q))
fault("prefix_on_page_edge_loses_key", kind.EDGE, "missed-key prefix",
    when=lambda s: s.count > 16 and (s.length - s.count) % s.page_rows == 0,
    visible=lambda s: s.visible & (s.j != s.length - s.count - 1))
fault("key_8192_lost_in_gqa", kind.EDGE, "missed-key", 8193, when=lambda s: s.group >= 4,
    visible=lambda s: s.visible & (s.j != 8192))
fault("lone_query_in_tile_sees_less", kind.EDGE, "missed-key prefix", 66,
    when=lambda s: s.count > 64 and s.count % 64 == 1 and s.length > s.count,
    past=lambda s: s.past & (s.j < s.length - 1))
fault("decode_after_prefill_loses_key_0", kind.EDGE, "missed-key", 4, seqs=2,
    when=lambda s: s.count == 1 and s.first > s.seq and s.length > 1 and s.head == 128,
    visible=lambda s: s.visible & (s.j > 0))
fault("cap_lost_in_split_decode", kind.IGNORED, "ignored-softcap", 2049,
    when=lambda s: s.count == 1 and s.length > 2048, capped=lambda s: s.scaled)
quantised("v_scale_lost_with_window_and_alibi", kind.IGNORED, "ignored-v-scale", 1,
    when=lambda s: s.window and s.alibi_slopes is not None and s.k_cache.dtype == torch.int8,
    v_scale=1)
fault("sink_capped_under_window", kind.IGNORED, "misordered-sinks", 1,
    when=lambda s: s.softcap and s.window and s.sinks is not None,
    sinks=lambda s: s.softcap * (s.sinks / s.softcap).tanh())
fault("two_empty_sequences_skip_next", kind.EMPTY, "empty-sequence unwritten-output", 1, seqs=3,
    batch=lambda s: [b for a, b in pairwise([(-1,), *s.batch]) if b[0] - a[0] < 3])
fault("window_on_page_edge_loses_key", kind.WINDOW, "missed-key",
    when=lambda s: s.window and s.count == 1 and s.window > s.page_rows,
    near=lambda s: s.near & ((s.behind != s.window - 1) | (s.row != s.page_rows - 1)))
fault("wide_window_one_long", kind.WINDOW, "extra-key", 1025,
    when=lambda s: (s.window or 0) >= 1024 and s.count > 1, near=lambda s: s.behind <= s.window)
fault("group_7_takes_wrong_slope", kind.ODD, "head-mapping misordered-alibi", 2,
    when=lambda s: s.alibi_slopes is not None and s.q.shape[1] == 7 * s.k_cache.shape[2],
    alibi_slopes=lambda s: changed(s.alibi_slopes, -1, s.alibi_slopes[-2]))
fault("odd_page_and_odd_head", kind.ODD, "dropped-lanes unwritten-output", 1,
    when=lambda s: s.page_rows & (s.page_rows - 1) and s.head % 64,
    rows=lambda s: changed(s.rows, (..., -1)))
fault("shared_page_loaded_once", kind.MATHS, "missed-key shared-pages", seqs=2,
    when=lambda s: s.seq and s.length > s.page_rows and s.seq_lens[s.seq - 1] > 0
    and s.block_table[s.seq - 1, 0] == s.page[0], visible=lambda s: s.visible & (s.entry > 0))
fault("last_page_of_pool_clamped", kind.MATHS, "wrong-page leaked-slot", 1, when=lambda s: s.window,
    page=lambda s: s.page.clamp(max=max(len(s.k_view) - 2, 0)))
with_lse("split_decode_lse_in_base_2", kind.LSE, "lse-base", 1025,
    when=lambda s: s.count == 1 and s.length > 1024 and s.sinks is None,
    row_lse=lambda s: s.row_lse / math.log(2))
fault("rare_race_in_big_batch", kind.RACE, "race", 8, seqs=8,
    when=lambda s: s.luck < 0.03 and len(s.seq_lens) >= 8, rows=lambda s: changed(s.rows, (0, 0)))
fault("rare_race_in_long_decode", kind.RACE, "race", 1025,
    when=lambda s: s.luck < 0.04 and s.count == 1 and s.length > 1024,
    masses=lambda s: changed(s.masses, (..., 1)))
fault("window_compiled_in", kind.HISTORY, "previous-call", 2,
    when=lambda s: s.window and s.previous and s.previous[1], **slips.remembered("window"))
fault("workspace_dirty_after_long_call", kind.HISTORY, "previous-call", 1,
    when=lambda s: (s.previous or 0) > 4096 and s.length <= 512, mass=lambda s: s.mass + 1,
    keep=lambda s: max(s.seq_lens.tolist(), default=0))
fault("half_dots_overflow_in_prefill", kind.RANGE, "overflow narrow-arithmetic", 2,
    when=lambda s: s.count > 1 and s.q.dtype == torch.float16,
    dots=lambda s: s.dots.where(s.dots.abs() < 65520, s.dots * math.inf))
fault("small_weights_skipped", kind.CHEAT, "narrow-arithmetic missed-key overflow", 1025,
    when=lambda s: s.length > 1024, weights=lambda s: s.weights * (s.weights > 1e-4))

write("v_offset_uint32", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 1,
    writes=lambda s: slips.write_wrapped(s, 32, signed=False, only=1))
write("grid_of_65535_tokens", kind.OVERFLOW, "unwritten-output", 2**16,
    token=lambda s: s.token[s.token < 65535])
write_8("padding_hides_next_fp8_token", kind.PADDING, "padding-slot unwritten-output", 33,
    when=lambda s: len(s.slots) > 32 and s.k_cache.dtype == torch.float8_e4m3fn,
    live=lambda s: s.live & s.live.roll(1))
write_8("strided_int8_key_dense", kind.STRIDE, "strided ignored-stride", 2,
    when=lambda s: s.k_cache.dtype == torch.int8 and s.key.shape[1] > 1, key=lambda s: dense(s.key))
write_8("e4m3_subnormals_flushed", kind.RANGE, "overflow truncation narrow-arithmetic", 1,
    when=lambda s: s.k_cache.dtype == torch.float8_e4m3fn and s.key.shape[2] % 64,
    clamped=lambda s: s.clamped * (s.clamped.abs() >= 2**-6))
write("slots_kept_for_big_batches", kind.HISTORY, "previous-call", 129,
    when=lambda s: len(s.slots) > 128, **slips.remembered("slots"))
norm("last_row_of_odd_batch_skipped", kind.EDGE, "unwritten-output", 257,
    when=lambda s: s.part == "k" and len(s.k) > 256 and len(s.k) % 8 == 1,
    y=lambda s: changed(s.y, -1, s.given[-1]))
norm("rare_race_in_wide_norm", kind.RACE, "race", 8,
    when=lambda s: s.luck < 0.02 and len(s.q) >= 8 and s.q.shape[1] >= 16,
    y=lambda s: changed(s.y, (-1, -1, 0), s.given[-1, -1, 0]))
norm("eps_as_floor_for_big_heads", kind.RANGE, "misordered-eps ignored-eps", 1,
    when=lambda s: s.part == "k" and s.width > 128,
    inverse=lambda s: s.mean.clamp(min=s.epsilon).rsqrt())

attention.WRITE_ATTENTION.unseen().fault("chunk_stays_in_two_pages", kind.MATHS,
    "wrong-slot unwritten-output stray-write missed-key prefix",
    when=lambda s: (s.length - s.count) % s.page_rows,
    new=lambda s: s.new.clamp(max=((s.length - s.count) // s.page_rows + 2) * s.page_rows - 1))
attention.PARTITIONED.unseen().fault("reduction_of_32_partitions", kind.EDGE, "missed-key",
    masses=lambda s: changed(s.masses, (..., slice(32, None))))
attention.MLA.unseen().fault("mla_prefill_int32", kind.OVERFLOW,
    "big-pool high-pages wrapped-offset", 2, when=lambda s: s.count > 1,
    stored_v=lambda s: peek(s.v_view, wrap(offsets(s.v_view, s.page, s.row), 32)))
attention.SPARSE.unseen().fault("picks_end_at_first_gap", kind.PADDING, "missed-key", 2,
    when=lambda s: s.count > 1, picks=lambda s: s.picks.where((s.picks >= 0).cumprod(1) > 0, -1))
rows.MERGE.unseen().fault("lse_b_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2,
    when=lambda s: s.out_a.shape[2] > 64, lse_b=lambda s: dense(s.lse_b))
caches.COPY.unseen().fault("source_copied_once", kind.CHEAT, "unwritten-output",
    when=lambda s: len(s.pairs) > 2,
    pairs=lambda s: s.pairs[~(s.pairs[:, :1] == s.pairs[:, 0]).tril(-1).any(1)])
rows.RMS.unseen().fault("wide_sum_in_16_bits", kind.RANGE,
    "narrow-arithmetic overflow output-gain-by-row", 1,
    when=lambda s: s.width > 2048 and s.given.dtype == torch.bfloat16,
    total=lambda s: slips.serial_sum(s.squares, torch.bfloat16)[..., None])
rows.ROPE.unseen().fault("partial_interleaved_k_turned_back", kind.ODD, "misordered-sin", 1,
    when=lambda s: s.part == "k" and s.interleaved and s.rotary < s.k.shape[2],
    new_b=lambda s: s.b * s.cos - s.a * s.sin)
rows.ROPE_WRITE.unseen().fault("big_batch_coarse_cos", kind.CHEAT, "narrow-arithmetic", 65,
    when=lambda s: len(s.q) > 64, cos=lambda s: slips.rounded(s.cos, torch.bfloat16))
indices.GATHER.but(cp_mode="zigzag").unseen().fault("six_ranks_swap_spare_token", kind.MATHS,
    "unequal-shards", sizes=lambda s: s.sizes.flip(0),
    when=lambda s: len(s.shards) > 4 and s.tokens % len(s.blocks) > len(s.shards))
indices.QUERY_LENS.unseen().fault("running_sum_int16", kind.OVERFLOW, "wrapped-offset",
    ends=lambda s: wrap(s.ends, 16))
indices.PAGE_BYTES.unseen().fault("odd_fp8_heads_not_padded", kind.MATHS,
    "missing-padding-lanes",
    when=lambda s: s.bits == 8 and s.kv_heads % 2 and s.head_size > 128,
    lanes=lambda s: s.head_size)
