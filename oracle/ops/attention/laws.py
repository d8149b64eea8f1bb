"""A query's result depends on its own sequence alone, however the engine arranges the work."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.op import Outputs
from oracle.core.paged.placement import place
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase


def pages_moved(caller: Caller, case: AttentionCase) -> None:
    """The same tokens in other pages give the same result."""
    batch: Batch = caller.op.build(case)
    moved = case.but(page_seed=(case.page_seed or 0) + 1)
    elsewhere = replace(batch, case=moved, placement=place(moved))
    here, there = _defined(caller, batch), _defined(caller, elsewhere)
    caller.agree("page_invariant", there, here)


def alone_against_batched(caller: Caller, case: AttentionCase) -> None:
    """A sequence alone gives the rows that it gives in a batch."""
    batch: Batch = caller.op.build(case)
    together = caller.call(batch)
    live = sorted(_live(batch), key=lambda s: case.seq_lens[s])
    for s in [live[0], live[-1]] if case.num_seqs > 1 else []:
        tokens = batch.sequences[s]
        if alone := _call_if_supported(caller, batch.alone(s, tokens)):
            own = _rows(together, batch.row_ranges[s])
            caller.agree("batch_invariant", _rows(alone, tokens.live), _rows(own, tokens.live))


def chunked_against_whole(caller: Caller, case: AttentionCase) -> None:
    """A prefill in two chunks gives the rows that it gives in one."""
    batch: Batch = caller.op.build(case)
    s = max(_live(batch), key=lambda s: case.query_lens[s])
    tokens, (new, total) = batch.sequences[s], case.lengths[s]
    whole = _call_if_supported(caller, batch.alone(s, tokens)) or caller.call(batch)
    cut = 1 + case.seed % max(new - 1, 1)
    seen = case.key_range(total - new, total, cut, case.span_rows[s])
    looks_ahead = seen.stop > total - new + cut
    for rows in (slice(0, cut), slice(cut, new)) if new > 1 and not looks_ahead else ():
        keys = slice(total - new + rows.stop)
        table = None if tokens.table is None else tokens.table[rows, keys]
        chunk = Tokens(tokens.q[rows], tokens.k[keys], tokens.v[keys], table)
        part = _call_if_supported(caller, batch.alone(s, chunk)) if chunk.live.any() else None
        if part and len(whole["out"]) == new:
            own = _rows(_rows(whole, rows), chunk.live)
            caller.agree("chunk_invariant", _rows(part, chunk.live), own)


def _live(batch: Batch) -> list[int]:
    """The sequences in which some query has a key."""
    return [s for s, tokens in enumerate(batch.sequences) if tokens.live.any()]


def _defined(caller: Caller, batch: Batch) -> Outputs:
    return caller.op.defined(batch, caller.call(batch))


def _call_if_supported(caller: Caller, batch: Batch) -> Outputs | None:
    """A batch that a law derives may be one that the kernel does not take."""
    return None if caller.op.refusal(batch.case) else caller.call(batch)


def _rows(outputs: Outputs, rows: slice | Tensor) -> Outputs:
    return {name: outputs[name][rows] for name in ("out", "lse") if name in outputs}
