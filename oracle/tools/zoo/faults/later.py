"""Faults written after the accounts were, to measure how often a cause is right."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from oracle.tools.zoo import attention, caches, delta, mamba, rows
from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.faults import fused_norm, layer_norm, merge_many, mrope, slots, top_k


def _upto(x: Tensor, count: int, axis: int = 0) -> Tensor:
    """Whether each index of an axis is below the count."""
    return torch.arange(x.shape[axis], device=x.device) < count


def _first_512_lanes(s: Steps) -> list[tuple[Tensor, Tensor]]:
    heads = max(512 // s.new_k.shape[2], 1)
    return [(view[:, :, :heads], new[:, :heads]) for view, new in s.writes]


def _zeros_before_short_rows(s: Steps) -> Tensor:
    return s.kept.masked_fill(_upto(s.kept, len(s.kept) - (s.end - s.first))[:, None], 0)


# fmt: off
fault = attention.ATTENTION.unseen().fault
fault("cap_taken_before_the_scale", kind.MATHS,
      "misordered-softcap", when=lambda s: s.softcap,
      capped=lambda s: s.softcap * (s.dots / s.softcap).tanh() * s.softmax_scale)
fault("slopes_indexed_by_kv_head", kind.MATHS,
      "head-mapping", when=lambda s: s.alibi_slopes is not None,
      bias=lambda s: s.bias[: s.heads // s.group].repeat_interleave(s.group, 0))
fault("sink_added_by_every_split", kind.EDGE,
      "misordered-sinks",
      mass=lambda s: s.masses.sum(2) + s.masses.shape[2] * (s.sink - s.peak).exp())
fault("window_start_rounded_down_to_its_page", kind.WINDOW,
      "extra-key", when=lambda s: s.window,
      near=lambda s: s.j >= (s.p - s.window + 1) // s.page_rows * s.page_rows)
attention.DECODE.unseen().fault("keys_shared_among_4_splits_rounding_down", kind.EDGE,
      "missed-key",
      visible=lambda s: s.visible & (s.j < (s.length // 4 * 4 if s.length > 256 else s.length)))
attention.PREFILL.unseen().fault("second_query_tile_masked_as_the_first", kind.EDGE,
      "missed-key", p=lambda s: (s.length - s.count + s.i % s.query_tile)[:, None])
attention.ATTENTION_8.unseen().fault("v_scale_applied_at_load_and_at_store", kind.MATHS,
      "misordered-scales", rows=lambda s: s.rows * s.v_scale)
attention.WITH_LSE.unseen().fault("lse_stored_without_its_maximum", kind.LSE,
      "lse-value", row_lse=lambda s: s.mass.log().T)
attention.MLA.unseen().fault("rope_lanes_left_out_of_the_logits", kind.MATHS,
      "dropped-lanes", queries=lambda s: s.queries * _upto(s.queries, s.value_size, 2))
attention.DECODE.unseen().fault("table_read_in_one_block_of_64_entries", kind.EDGE,
      "wrong-page", entry=lambda s: s.entry % 64)

caches.WRITE.unseen().fault("write_covers_512_lanes_of_a_token", kind.EDGE,
      "unwritten-output", writes=_first_512_lanes)
caches.WRITE_8.unseen().fault("values_multiplied_by_the_scale_on_write", kind.MATHS,
      "misordered-scales", ratio=lambda s: s.x * s.x_scale)
caches.WRITE.unseen().fault("write_returns_at_the_first_padding_slot", kind.PADDING,
      "unwritten-output padding-slot", live=lambda s: s.live.cumprod(0).bool())

rows.RMS.unseen().fault("eps_added_to_the_sum_of_squares", kind.MATHS,
      "misordered-eps", epsilon=lambda s: s.epsilon / s.width)
fused_norm.GATED.unseen().fault("every_group_reads_the_first_weights", kind.MATHS,
      "misordered-weights", gain=lambda s: s.gain[: s.lanes].repeat(len(s.gain) // s.lanes))
fused_norm.ADD.unseen().fault("mean_square_taken_before_the_residual", kind.MATHS,
      "misordered-residual", mean=lambda s: s.x.float().square().mean(1)[:, None, None])
layer_norm.LAYER.unseen().fault("bias_added_before_the_weight", kind.MATHS,
      "misordered-bias", when=lambda s: s.bias is not None,
      y=lambda s: (s.unit + s.bias) * s.weight)

rows.ROPE.unseen().fault("second_lane_turned_from_the_new_first", kind.MATHS,
      "overwritten-lane", new_b=lambda s: s.b * s.cos + s.new_a * s.sin)
rows.ROPE.unseen().fault("rope_turns_32_pairs_at_most", kind.EDGE,
      "unwritten-output dropped-lanes", cos=lambda s: s.cos.where(_upto(s.cos, 32, 2), 1),
      sin=lambda s: s.sin.where(_upto(s.sin, 32, 2), 0))
mrope.MROPE.unseen().fault("height_and_width_positions_exchanged", kind.MATHS,
      "misordered-axes", axes=lambda s: -s.axes % 3)

rows.MERGE.unseen().fault("merge_reads_every_lse_from_head_0", kind.STRIDE,
      "wrong-index", given=lambda s: s.given[..., :1].expand_as(s.given))
merge_many.MANY.unseen().fault("merge_stops_at_the_first_empty_part", kind.EMPTY,
      "missed-part empty-parts", empty=lambda s: s.empty.cumsum(0) > 0)

mamba.CONV.unseen().fault("short_chunk_zeroes_the_older_conv_state", kind.EDGE,
      "short-sequence", kept=_zeros_before_short_rows)
mamba.STEPWISE.unseen().fault("skip_term_left_outside_the_gate", kind.MATHS,
      "misordered-skip", when=lambda s: s.gate is not None and s.skip is not None,
      result=lambda s: (s.y * silu(s.gate.float()) + s.skip[:, None] * s.x).to(s.x.dtype))
delta.CHUNKED.unseen().fault("every_chunk_starts_from_the_initial_state", kind.EDGE,
      "lost-state", incoming=lambda s: s.carried)
delta.with_raw_gates(delta.STEPWISE).unseen().fault("a_log_used_without_its_exp", kind.MATHS,
      "wrong-decay", speed=lambda s: s.a_log[:, None])

top_k.TOP_K.unseen().fault("top_k_compares_the_floats_bits_as_integers", kind.RANGE,
      "misordered-scores", keys=lambda s: s.keys.view(torch.int32))
top_k.TOP_K.unseen().fault("top_k_reads_whole_vectors_of_4_only", kind.EDGE,
      "missed-candidate", when=lambda s: len(getattr(s, "given", ())) >= s.k + 4,
      keys=lambda s: s.keys[: len(s.keys) // 4 * 4])

slots.MAPPING.unseen().fault("offset_in_page_taken_from_the_query_index", kind.MATHS,
      "ignored-position unaligned-start", within=lambda s: s.index % s.page_size)
slots.KEYS.unseen().fault("key_slots_read_the_table_of_sequence_mod_32", kind.EDGE,
      "wrong-sequence wrong-index", page=lambda s: s.block_table[s.seq % 32, s.column].long())

# These were written after the accounts had been mended for those above.
fault("alibi_left_out_on_the_path_for_whole_tiles", kind.IGNORED, "ignored-alibi-slopes",
      when=lambda s: s.alibi_slopes is not None,
      bias=lambda s: s.bias * (s.j >= s.length // 64 * 64))
attention.PREFILL.unseen().fault("queries_loaded_without_the_sequence_start", kind.MATHS,
      "head-mapping wrong-index", queries=lambda s: s.q[s.i].float())
attention.DECODE.unseen().fault("values_lag_a_page_behind_the_keys", kind.EDGE, "wrong-page",
      stored_v=lambda s: s.stored_v[torch.where(s.entry > 0, s.j - s.page_rows, s.j)])
attention.PREFILL.unseen().fault("causal_row_not_divided_by_the_group", kind.ODD, "extra-key",
      p=lambda s: (s.length - s.count + s.i * s.group)[:, None])
attention.DECODE.unseen().fault("splits_joined_with_equal_weights", kind.EDGE, "missing-rescale",
      shares=lambda s: torch.ones_like(s.shares) / s.shares.shape[2])
caches.WRITE.unseen().fault("row_in_page_masked_with_15", kind.ODD, "wrong-slot",
      to_row=lambda s: s.to_row & 15)
caches.COPY.unseen().fault("every_pair_copies_the_first_source", kind.MATHS,
      "wrong-index wrong-page wrong-slot", moved=lambda s: s.moved[:1].expand_as(s.moved))
rows.RMS.unseen().fault("only_the_first_warps_squares_are_summed", kind.EDGE, "dropped-lanes",
      squares=lambda s: s.squares * (torch.arange(s.width, device=s.x.device) % 128 < 32))
layer_norm.LAYER.unseen().fault("layer_norm_adds_eps_to_the_deviation", kind.MATHS,
      "misordered-eps", unit=lambda s: (s.rows - s.mean) / (s.variance.sqrt() + s.eps))
rows.ROPE.unseen().fault("partial_rope_pairs_lanes_across_half_the_head", kind.ODD,
      "misordered-pairs", halves=lambda s: tuple(
          slice(first, first + s.rotary // 2) for first in (0, s.q.shape[2] // 2)))
rows.MERGE.unseen().fault("merge_never_divides_by_the_sum", kind.MATHS,
      "missing-rescale misordered-weights output-gain", shares=lambda s: s.masses)
mamba.CONV.unseen().fault("conv_leaves_out_the_oldest_tap", kind.EDGE, "dropped-taps dropped-lanes",
      products=lambda s: s.products[..., 1:])
mamba.CHUNKED.unseen().fault("keys_enter_the_state_undecayed", kind.MATHS,
      "wrong-decay ignored-decay",
      keys=lambda s: (s.b[s.rows, s.group].float() * s.d[s.rows, :, None]).transpose(0, 1))
top_k.TOP_K.unseen().fault("row_end_taken_for_its_length", kind.MATHS, "missed-candidate",
      keys=lambda s: s.keys[: max(s.length - s.first, min(s.k, s.length))])
slots.MAPPING.unseen().fault("page_id_multiplied_by_16", kind.IGNORED, "ignored-page-size",
      slots=lambda s: s.page * 16 + s.within)
