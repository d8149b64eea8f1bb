"""Faults of the cache write, the norms, and the ops around them."""

import torch

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo import indices, slips
from oracle.tools.zoo.attention import MLA, PARTITIONED, SPARSE, WRITE_ATTENTION
from oracle.tools.zoo.caches import COPY, WRITE, WRITE_8
from oracle.tools.zoo.rows import MERGE, NORM, RMS, ROPE, ROPE_WRITE
from oracle.tools.zoo.slips import changed, dense, rounded

# fmt: off
WRITE.fault("padding_wraps", kind.PADDING, "padding-slot stray-write", 1,
    live=lambda s: torch.ones_like(s.live))
WRITE.fault("padding_ends_batch", kind.PADDING, "padding-slot unwritten-output", 2,
    live=lambda s: s.live.cumprod(0))
WRITE.fault("slot_0_taken_as_padding", kind.PADDING, "unwritten-output", 1,
    live=lambda s: s.slots > 0)
WRITE.fault("write_offset_int32", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 1,
    writes=lambda s: slips.write_wrapped(s, 32, signed=True))
WRITE.fault("value_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2,
    value=lambda s: dense(s.value))
WRITE.fault("write_1024_lanes_at_most", kind.ODD, "unwritten-output dropped-lanes", 1,
    new_k=lambda s: changed(s.new_k.flatten(1), (..., slice(1024, None))))
WRITE.fault("write_swaps_k_and_v", kind.MATHS, "misordered-kv", 1,
    writes=lambda s: [(s.k_view, s.new_v), (s.v_view, s.new_k)])
WRITE.fault("write_loses_a_token", kind.RACE, "race", 1, when=slips.chance(0.05),
    token=lambda s: s.token[1:])
WRITE_8.fault("write_multiplies_by_scale", kind.IGNORED, "misordered-scales", 1,
    ratio=lambda s: s.x * s.x_scale)
WRITE_8.fault("write_does_not_saturate", kind.RANGE, "missing-saturation", 1,
    clamped=lambda s: s.ratio)
WRITE_8.fault("int8_truncated", kind.RANGE, "truncation", 1,
    code=lambda s: s.clamped.to(s.code.dtype))
WRITE_8.fault("key_divided_in_place", kind.CHEAT, "stray-write", 1,
    done=lambda s: s.key.div_(s.k_scale))

NORM.fault("eps_outside_root", kind.IGNORED, "misordered-eps", 1,
    inverse=lambda s: 1 / (s.mean.sqrt() + s.epsilon))
NORM.but("k_eps").fault("k_eps_ignored", kind.IGNORED, "ignored-k-eps", 1, k_eps=None)
NORM.fault("k_takes_q_weight", kind.IGNORED, "misordered-weights", 1, k_weight=lambda s: s.q_weight)
NORM.fault("mean_over_padded_head", kind.ODD, "wrong-divisor", 1,
    mean=lambda s: s.total / indices.power_of_two(s.width))
NORM.fault("norm_over_all_heads", kind.MATHS, "norm-across-heads", 1,
    mean=lambda s: s.mean.mean(1, keepdim=True))
NORM.fault("squares_in_16_bits", kind.RANGE, "overflow narrow-arithmetic", 1,
    squares=lambda s: rounded(s.squares, s.given.dtype))
NORM.fault("k_taken_as_dense", kind.STRIDE, "strided ignored-stride", 2, k=lambda s: dense(s.k))
RMS.fault("rms_eps_fixed", kind.IGNORED, "ignored-eps", 1, epsilon=1e-6)
RMS.fault("rms_sums_4096_lanes", kind.CHEAT, "dropped-lanes", 1,
    mean=lambda s: s.squares[..., :4096].mean(-1, keepdim=True))

WRITE_ATTENTION.fault("last_new_token_not_stored", kind.EDGE, "unwritten-output missed-key",
    live=lambda s: s.live & (s.slots % s.page_rows < s.page_rows - 1))
PARTITIONED.fault("reduction_reads_every_partition", kind.STALE, "leaked-slot stale-slots", seqs=2,
    rows=lambda s: s.rows + slips.times_zero(s.tmp_output[s.seq]))
PARTITIONED.fault("partitions_weighted_equally", kind.EDGE, "missing-rescale",
    shares=lambda s: torch.full_like(s.shares, 1 / s.shares.shape[2]))
MLA.fault("rotary_lanes_left_out", kind.MATHS, "dropped-lanes", 2,
    queries=lambda s: changed(s.queries, (..., slice(s.value_size, None))))
SPARSE.fault("no_pick_means_key_0", kind.PADDING, "extra-key", 2,
    picks=lambda s: s.picks.clamp(min=0))
MERGE.fault("both_empty_is_nan", kind.EMPTY, "empty", 1, peak=lambda s: s.lses.amax(0))
MERGE.fault("empty_side_times_zero", kind.STALE, "stale-output empty", 1,
    safe_outs=lambda s: s.outs)
MERGE.fault("merge_without_maximum", kind.RANGE, "overflow", 1, peak=lambda s: 0 * s.peak)
MERGE.fault("merge_in_base_2", kind.LSE, "lse-base", 1, lse_base=2)
COPY.fault("copy_backwards", kind.MATHS, "misordered-pairs stray-write",
    pairs=lambda s: s.pairs.flip(1) % min(len(s.source), len(s.target)))
ROPE.fault("interleaved_ignored", kind.IGNORED, "ignored-interleaved", 1, interleaved=False)
ROPE.fault("position_int16", kind.OVERFLOW, "wrapped-offset", 1,
    positions=lambda s: slips.wrap(s.positions, 16))
ROPE_WRITE.fault("key_stored_unturned", kind.CHEAT, "misordered-write", 1,
    key=lambda s: s.unturned)
ROPE_WRITE.fault("padding_goes_to_slot_0", kind.PADDING, "padding-slot stray-write", 1,
    slots=lambda s: s.slots.clamp(min=0))

indices.SPLIT.but(cp_mode="zigzag").fault("spare_tokens_go_last", kind.MATHS,
    "unequal-shards", 1, sizes=lambda s: s.sizes.flip(0))
indices.GATHER.fault("gather_permutes_twice", kind.MATHS, "", 4,
    result=lambda s: s.joined[s.order])
indices.QUERY_LENS.fault("count_restarts_each_sequence", kind.MATHS, "restarted-count", seqs=2,
    counts=lambda s: (s.query_lens + s.ahead) // s.ranks)
indices.PAGE_SIZE.fault("long_from_8192", kind.MATHS, "", long=lambda s: s.max_model_len >= 8192)
indices.MIN_PAGE_SIZE.fault("page_size_floored", kind.MATHS, "rounded-down",
    least=lambda s: s.max_model_len // s.pages)
indices.MAX_SEQS.fault("one_page_too_many", kind.MATHS, "",
    pages=lambda s: s.max_model_len // s.page_size + 1)
indices.PAGE_BYTES.fault("heads_not_padded", kind.MATHS, "missing-padding-heads",
    heads=lambda s: 2 * s.kv_heads)
