"""A query's result depends on its own sequence alone, however the engine arranges the work."""

from __future__ import annotations

from dataclasses import replace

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
    pairs = zip(batch.sequences, batch.row_ranges, strict=True)
    live = sorted((pair for pair in pairs if _is_live(pair[0])), key=lambda pair: len(pair[0].k))
    for tokens, rows in [live[0], live[-1]] if case.num_seqs > 1 else []:
        if alone := _call_if_supported(caller, batch.rebatched([tokens])):
            caller.agree("batch_invariant", _rows(alone, slice(None)), _rows(together, rows))


def chunked_against_whole(caller: Caller, case: AttentionCase) -> None:
    """A prefill in two chunks gives the rows that it gives in one."""
    batch: Batch = caller.op.build(case)
    tokens = max(filter(_is_live, batch.sequences), key=lambda each: len(each.q))
    whole = _call_if_supported(caller, batch.rebatched([tokens])) or caller.call(batch)
    new, total = len(tokens.q), len(tokens.k)
    cut = 1 + case.seed % max(new - 1, 1)
    looks_ahead = case.span(total - new, total, cut).stop > total - new + cut
    for rows in (slice(0, cut), slice(cut, new)) if new > 1 and not looks_ahead else ():
        keys = slice(total - new + rows.stop)
        table = None if tokens.table is None else tokens.table[rows, keys]
        chunk = Tokens(tokens.q[rows], tokens.k[keys], tokens.v[keys], table)
        part = _call_if_supported(caller, batch.rebatched([chunk]))
        if part and len(whole["out"]) == new:
            caller.agree("chunk_invariant", _rows(part, slice(None)), _rows(whole, rows))


def _is_live(tokens: Tokens) -> bool:
    return len(tokens.q) > 0 and len(tokens.k) > 0


def _defined(caller: Caller, batch: Batch) -> Outputs:
    return caller.op.defined(batch, caller.call(batch))


def _call_if_supported(caller: Caller, batch: Batch) -> Outputs | None:
    """A batch that a law derives may be one that the kernel does not take."""
    return None if caller.op.refusal(batch.case) else caller.call(batch)


def _rows(outputs: Outputs, rows: slice) -> Outputs:
    return {name: outputs[name][rows] for name in ("out", "lse") if name in outputs}
