"""Faults of the delta rule and of its pool of states, and the right kernels beside them."""

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.delta import (
    CHUNKED,
    FACTORED,
    STEPWISE,
    by_channel,
    with_drafts,
    with_raw_gates,
    with_raw_gates_by_channel,
)

_DECODE = STEPWISE.but(without="query_start has_state", padding_slot=0)

# fmt: off
STEPWISE.but(max_beta=2).honest("delta_stepwise")
CHUNKED.honest("delta_chunks_of_64")
CHUNKED.but(max_beta=2).honest("delta_chunks_of_128", chunk=128, prescaled=True, by_factors=False)
by_channel(CHUNKED).but(head_sizes=[16, 32, 64]).honest("delta_by_channel_chunked", chunk=16)
by_channel(FACTORED).but(dtypes=["bfloat16"], min_log_decay=-5).honest("delta_by_channel_factored")
with_drafts(with_raw_gates(STEPWISE)).honest("delta_drafts_raw_gates")
with_raw_gates_by_channel(_DECODE).but("min_log_decay").honest("delta_raw_gates_by_channel")

CHUNKED.fault("delta_state_lost_after_256", kind.EDGE, "lost-state", 257,
    incoming=lambda s: s.incoming * (s.first % 256 > 0 or not s.first))
CHUNKED.fault("delta_inverse_without_decay", kind.MATHS, "undecayed-inverse", 2,
    mixed=lambda s: s.chunk_rates * (s.chunk_keys @ s.chunk_keys.mT).tril(-1))
STEPWISE.fault("delta_predicts_before_decay", kind.MATHS, "undecayed-prediction", 1,
    predicted=lambda s: s.before @ s.key)
STEPWISE.fault("delta_fresh_state_times_0", kind.STALE, "leaked-slot stale-slots", 1,
    carried=lambda s: s.held * s.has_state[s.seq])
STEPWISE.fault("delta_empty_sequence_clears_slot", kind.EMPTY, "empty-slot no-query", 0,
    skipped=lambda s: s.slots[s.seq, 0] < 0)
_DECODE.fault("delta_padding_writes_slot_0", kind.PADDING, "padding-slot padding", 1,
    skipped=False)
_DECODE.fault("delta_slot_int16", kind.OVERFLOW, "wrapped-offset big-pool", 1,
    slots=lambda s: s.slots & 0x7FFF)
with_drafts(STEPWISE).fault("delta_starts_from_first_draft", kind.IGNORED, "wrong-draft", 1,
    last_draft=0)
with_raw_gates_by_channel(_DECODE).fault("delta_channel_bias_left_out", kind.IGNORED,
    "ignored-dt-bias", 1, biased=lambda s: s.channel_raw_decay.float())
