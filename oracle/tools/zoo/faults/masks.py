"""Faults and honest variants of spans, chunks, custom masks, sparse MLA, narrow V and drafts."""

from collections.abc import Callable

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.masked import (
    CHUNKS,
    CUSTOM,
    DRAFTS,
    EVERY_MASK,
    NARROW,
    SPANS,
    SPARSE_MLA,
    SPARSE_SLOTS,
)
from oracle.tools.zoo.slips import offsets, peek, rounded, wrap


def _in_dtype(*steps: str) -> dict[str, Callable[[Steps], Tensor]]:
    """Hooks that round these steps to the dtype."""
    return {x: lambda s, x=x: rounded(getattr(s, x), s.q.dtype) for x in steps}  # type: ignore[misc]


def _columns(s: Steps) -> Tensor:
    return torch.arange(s.picks.shape[1], device=s.picks.device)


_PRESCALED = {
    "queries": lambda s: rounded(s.queries * s.softmax_scale, s.q.dtype),
    "scaled": lambda s: s.dots,
}

EVERY_MASK.honest("masks_online_64", partition_size=64, query_tile=64, **_in_dtype("weights"))
EVERY_MASK.honest("masks_prescaled_q", **_PRESCALED, **_in_dtype("partials"))
NARROW.honest("narrow_v", **_PRESCALED, **_in_dtype("weights"))
DRAFTS.honest("drafts", **_in_dtype("weights"))
SPARSE_MLA.honest("sparse_mla", **_in_dtype("queries"))
SPARSE_SLOTS.honest("sparse_mla_slots", **_in_dtype("queries", "weights"))

# fmt: off
SPANS.fault("span_end_excluded", kind.WINDOW, "missed-key", 2,
    holds_key=lambda s: s.holds_key & (s.j < s.used[:, 1:]))
SPANS.fault("window_always_cuts_spans", kind.IGNORED, "misordered-spans missed-key", 2,
    opened=lambda s: s.together & s.near)
SPANS.fault("window_never_cuts_spans", kind.IGNORED, "ignored-window-cuts-spans stale-window", 2,
    opened=lambda s: s.together)
SPANS.fault("spans_see_each_other", kind.WINDOW, "extra-key", 3,
    together=lambda s: s.holds_query.any(1, keepdim=True) & s.holds_key.any(0))
SPANS.fault("span_ends_with_tile", kind.EDGE, "missed-key", 65,
    opened=lambda s: s.opened & (s.j // 64 <= s.p // 64))
SPANS.fault("four_spans_at_most", kind.ODD, "missed-key misordered-spans", 2,
    own_spans=lambda s: s.own_spans[:4])

CHUNKS.fault("chunks_as_window", kind.WINDOW, "misordered-chunks extra-key stale-window", 3,
    oldest=lambda s: s.p + 1 - s.chunk_size * (s.lookback + 1))
CHUNKS.fault("chunk_of_first_query", kind.WINDOW, "extra-key", 2, chunk=lambda s: s.chunk[:1])
CHUNKS.fault("lookback_1_at_most", kind.IGNORED, "missed-key", 3,
    lookback=lambda s: min(s.lookback, 1))
CHUNKS.fault("chunk_begins_with_page", kind.EDGE, "extra-key stale-window", 2,
    oldest=lambda s: s.oldest // s.page_rows * s.page_rows)

CUSTOM.fault("mask_and_causal", kind.IGNORED, "later-keys missed-key", 2,
    shown=lambda s: s.shown & s.past)
CUSTOM.fault("mask_skips_prefix", kind.IGNORED, "hidden-prefix stale-hidden extra-key", 2,
    shown=lambda s: s.shown | (s.j < s.length - s.count))
CUSTOM.fault("mask_start_ignored", kind.MATHS, "ignored-mask-start", 3, seqs=2,
    mask_rows=lambda s: s.i[:, None] * s.length)
CUSTOM.fault("tree_in_64_bits", kind.OVERFLOW, "extra-key", 66,
    shown=lambda s: s.shown | (s.past & (s.j >= s.length - s.count + 64)))

SPARSE_MLA.fault("list_ends_at_first_hole", kind.PADDING, "missed-key", 1,
    valid=lambda s: s.valid.cummin(1).values)
SPARSE_MLA.fault("list_of_1024_at_most", kind.EDGE, "missed-key", 1,
    valid=lambda s: s.valid & (_columns(s) < 1024))
SPARSE_MLA.fault("hole_times_zero", kind.STALE, "stale-hidden leaked-slot", 2,
    keys=lambda s: s.gathered)
SPARSE_SLOTS.fault("slot_0_is_a_hole", kind.PADDING, "missed-key", 1, valid=lambda s: s.picks > 0)
SPARSE_SLOTS.fault("slot_offset_int32", kind.OVERFLOW, "big-pool high-pages wrapped-offset", 1,
    gathered=lambda s: peek(s.kv_cache[:, :, None], wrap(offsets(
        s.kv_cache, s.page, s.picks.clamp(min=0) % s.kv_cache.shape[1]), 32).flatten(),
    ).view(s.gathered.shape).float())

NARROW.but(without="scale").fault("scale_of_v", kind.MATHS, "effective-scale", 2,
    softmax_scale=lambda s: s.v_view.shape[3] ** -0.5)
NARROW.fault("k_as_narrow_as_v", kind.ODD, "dropped-lanes", 2,
    keys=lambda s: s.keys * (torch.arange(s.head, device=s.q.device) < s.v_view.shape[3]))
DRAFTS.fault("drafts_see_each_other", kind.WINDOW, "ignored-causal extra-key", 2,
    past=lambda s: torch.ones_like(s.past))
# fmt: on
