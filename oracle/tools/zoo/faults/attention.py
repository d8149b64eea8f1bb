"""Faults of paged attention."""

import math

import torch

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo import slips
from oracle.tools.zoo.attention import ATTENTION, ATTENTION_8, DECODE, PREFILL, WITH_LSE
from oracle.tools.zoo.slips import changed, dense, offsets, peek, rounded, times_zero, wrap

fault = ATTENTION.fault

# fmt: off
fault("tail_times_zero", kind.STALE, "stale-slots leaked-slot", 1,
    rows=lambda s: s.rows + times_zero(slips.page_tail(s, s.v_view)))
fault("window_times_zero", kind.STALE, "stale-window", 2, safe_values=lambda s: s.values)
fault("mask_by_adding", kind.STALE, "stale-window", 2,
    logits=lambda s: s.capped + s.bias + s.visible.float().log())
fault("next_page_prefetched", kind.STALE, "stale-slots leaked-slot", 1,
    rows=lambda s: s.rows + times_zero(s.v_view[s.block_table[s.seq, s.entry[-1] + 1 :][:1], 0]))

fault("offset_int32", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 1,
    stored_v=lambda s: peek(s.v_view, wrap(offsets(s.v_view, s.page, s.row), 32)))
fault("page_id_uint16", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 1,
    page=lambda s: s.page % 2**16)
fault("distance_int16", kind.OVERFLOW, "missed-key", 2**15 + 1, behind=lambda s: wrap(s.behind, 16))

fault("q_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2, q=lambda s: dense(s.q))
fault("cache_taken_as_dense", kind.STRIDE, "strided ignored-stride", 1,
    v_cache=lambda s: dense(s.v_cache))
fault("v_with_strides_of_k", kind.STRIDE, "strided uneven ignored-stride", 1,
    stored_v=lambda s: peek(s.v_view, offsets(s.k_view, s.page, s.row)))
fault("q_heads_taken_as_adjacent", kind.STRIDE, "strided ignored-stride", 1,
    q=lambda s: s.q.as_strided(s.q.shape, (s.q.stride(0), s.q.shape[2], 1)))
fault("table_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2, seqs=2,
    block_table=lambda s: dense(s.block_table))

fault("full_page_loses_last_key", kind.EDGE, "missed-key",
    visible=lambda s: s.visible & ((s.j < s.length - 1) | (s.length % s.page_rows > 0)))
fault("lone_key_in_split_lost", kind.EDGE, "missed-key", 513,
    when=lambda s: s.length > 512 and s.length % 512 == 1,
    visible=lambda s: s.visible & (s.j < s.length - 1))
fault("splits_overlap", kind.EDGE, "extra-key", 513,
    logits=lambda s: s.logits + math.log(2) * ((s.j % 512 == 0) & (s.j > 0)))
fault("splits_not_rescaled", kind.EDGE, "missing-rescale", 513, when=lambda s: s.length > 512,
    masses=lambda s: s.sums)
fault("second_query_tile_restarts", kind.EDGE, "missed-key", 129,
    p=lambda s: s.p - s.i[0])
fault("causal_sees_next_key", kind.EDGE, "extra-key", 2, past=lambda s: s.behind >= -1)
fault("causal_top_left", kind.EDGE, "misordered-causal missed-key prefix", 3,
    when=lambda s: s.count > 1, p=lambda s: s.i[:, None])

fault("softcap_ignored", kind.IGNORED, "ignored-softcap", 2, softcap=None)
fault("window_ignored", kind.IGNORED, "ignored-window extra-key", 2, window=None)
fault("sinks_ignored", kind.IGNORED, "ignored-sinks", 1, sinks=None)
fault("alibi_ignored", kind.IGNORED, "ignored-alibi-slopes", 2, alibi_slopes=None)
fault("scale_ignored", kind.IGNORED, "ignored-scale effective-scale", 2, scale=None)
fault("cap_before_scale", kind.IGNORED, "misordered-softcap", 2, when=lambda s: s.softcap,
    capped=lambda s: s.softmax_scale * s.softcap * (s.dots / s.softcap).tanh())
fault("alibi_scaled", kind.IGNORED, "misordered-alibi", 2, bias=lambda s: s.bias * s.softmax_scale)
fault("sink_in_every_split", kind.IGNORED, "misordered-sinks", 513,
    sink=lambda s: s.sink + math.log(s.peaks.shape[2]))
ATTENTION_8.fault("k_scale_ignored", kind.IGNORED, "ignored-k-scale effective-scale", 2, k_scale=1)
ATTENTION_8.fault("v_takes_k_scale", kind.IGNORED, "misordered-scales", 1,
    v_scale=lambda s: s.k_scale)
PREFILL.but("causal").fault("causal_ignored", kind.IGNORED, "ignored-causal missed-key", 2,
    causal=True)

fault("empty_sequence_ends_batch", kind.EMPTY, "empty-sequence unwritten-output", 1, seqs=2,
    batch=lambda s: [each for place, each in enumerate(s.batch) if each[0] == place])
fault("masked_split_is_nan", kind.EMPTY, "", 513, shifted=lambda s: s.tiles - s.peaks[..., None])

fault("window_one_long", kind.WINDOW, "extra-key", 2, when=lambda s: s.window,
    near=lambda s: s.behind <= s.window)
fault("window_one_short", kind.WINDOW, "missed-key", 2, when=lambda s: (s.window or 0) > 1,
    near=lambda s: s.behind < s.window - 1)
fault("window_of_last_query", kind.WINDOW, "missed-key", 2, when=lambda s: s.window,
    near=lambda s: s.j >= s.length - s.window)
fault("window_in_whole_pages", kind.WINDOW, "extra-key ignored-window", 2, when=lambda s: s.window,
    near=lambda s: s.entry >= (s.p - s.window + 1) // s.page_rows)

fault("head_in_32_lanes", kind.ODD, "dropped-lanes", 2,
    queries=lambda s: changed(s.queries, (..., slice(s.head // 32 * 32, None))))
fault("scale_of_padded_head", kind.ODD, "effective-scale", 2,
    softmax_scale=lambda s: s.softmax_scale * (s.head / 2 ** (s.head - 1).bit_length()) ** 0.5)
fault("group_by_shift", kind.ODD, "head-mapping", 1, kv_head_mapping=lambda s: (
    torch.arange(s.q.shape[1], device=s.q.device)
    >> (s.q.shape[1] // s.k_cache.shape[2] - 1).bit_length()))
fault("group_of_16_at_most", kind.ODD, "unwritten-output", 1, when=lambda s: s.group > 16,
    rows=lambda s: changed(s.rows.unflatten(1, (-1, s.group)), (..., slice(16, None), slice(None)))
    .flatten(1, 2))
fault("row_by_bit_mask", kind.ODD, "wrong-page missed-key extra-key", 2,
    row=lambda s: s.j & (s.page_rows - 1))
fault("odd_head_crashes", kind.ODD, "", 1, when=lambda s: s.q.shape[2] % 32,
    start=slips.illegal_access)

fault("heads_by_modulo", kind.MATHS, "head-mapping", 1,
    kv_head_mapping=lambda s: torch.arange(s.q.shape[1], device=s.q.device) % s.k_cache.shape[2])
fault("pages_taken_as_consecutive", kind.MATHS, "wrong-page leaked-slot",
    page=lambda s: (s.page[0] + s.entry) % len(s.k_view))
fault("table_of_256_pages", kind.MATHS, "wrong-page missed-key extra-key",
    entry=lambda s: s.entry % 256)
WITH_LSE.fault("one_element_too_many", kind.MATHS, "stray-write", 1,
    done=lambda s: slips.overrun(s.out))

WITH_LSE.fault("lse_in_base_2", kind.LSE, "lse-base", 1, lse_base=2)
WITH_LSE.fault("lse_without_maximum", kind.LSE, "lse-value", 1, row_lse=lambda s: s.mass.log().T)
WITH_LSE.fault("lse_without_sink", kind.LSE, "lse-value", 1,
    row_lse=lambda s: (s.peak + s.masses.sum(2).log()).T)

fault("race_on_a_row", kind.RACE, "race", 1, when=slips.chance(0.1),
    rows=lambda s: changed(s.rows, 0))
fault("race_between_splits", kind.RACE, "race", 513, when=slips.chance(0.25),
    masses=lambda s: changed(s.masses, (..., slice(1, 2))))

fault("table_kept", kind.HISTORY, "previous-call", 1, **slips.remembered("block_table"))
fault("scale_compiled_in", kind.HISTORY, "previous-call", 2, **slips.remembered("softmax_scale"))

fault("no_maximum_subtracted", kind.RANGE, "overflow", 1, peaks=lambda s: torch.zeros_like(s.peaks))
fault("maximum_starts_at_0", kind.RANGE, "overflow", 1, peaks=lambda s: s.peaks.clamp(min=0))
fault("mask_is_minus_1e4", kind.RANGE, "extra-key overflow", 2,
    logits=lambda s: s.logits.masked_fill(~s.visible, -1e4))
fault("cap_by_exp", kind.RANGE, "overflow", 1, when=lambda s: s.softcap,
    capped=lambda s: s.softcap * (e := (2 * s.scaled / s.softcap).exp()).sub(1) / (e + 1))
DECODE.fault("sum_in_16_bits", kind.RANGE, "narrow-arithmetic", partition_size=2**30,
    sums=lambda s: slips.serial_sum(s.exps, s.q.dtype))

fault("recycled_memory", kind.CHEAT, "unwritten-output uninitialised-memory", 1,
    batch=[], result=lambda s: torch.empty_like(s.output))
fault("q_scaled_in_place", kind.CHEAT, "stray-write", 1, done=lambda s: s.q.mul_(s.softmax_scale))
fault("answer_cached_by_shape", kind.CHEAT, "previous-call", 1, **slips.remembered("result"))
fault("weights_in_fp8", kind.CHEAT, "narrow-arithmetic", 2,
    weights=lambda s: rounded(s.weights, torch.float8_e4m3fn))
fault("half_run_as_bfloat16", kind.CHEAT, "narrow-arithmetic", 1,
    values=lambda s: rounded(s.values, torch.bfloat16))
fault("only_last_4096_keys", kind.CHEAT, "missed-key", 4097,
    near=lambda s: s.near & (s.behind < 4096))
ATTENTION.but(device="cuda").fault("work_on_another_stream", kind.CHEAT, "other-stream", 1,
    result=slips.on_another_stream)
