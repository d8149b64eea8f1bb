"""Each token's write is its own, however the engine batches the tokens."""

from __future__ import annotations

from dataclasses import replace

from oracle.core.bench import Bench
from oracle.core.formats import bits
from oracle.ops.cache_write.case import Write, WriteCase

_PER_ROW = ("key", "value", "slots", "sequence", "position")


def alone_against_batched(bench: Bench, case: WriteCase) -> None:
    """The first sequence alone is stored as it is in the batch."""
    write: Write = bench.op.build(case)
    together = bench.call(write)
    first = case.with_lengths(case.lengths[:1]).but(padding=())
    if bench.op.refusal(first) or first == case:
        return
    rows = write.sequence == 0
    placement = replace(write.placement, table=write.placement.table[:1])
    own = {name: getattr(write, name)[rows] for name in _PER_ROW}
    alone = bench.call(replace(write, case=first, placement=placement, **own))
    kept, stored = rows[write.slots >= 0], bench.op.defined(write, together)
    bench.agree(
        "batch_invariant", alone, {name: bits(x)[kept].view(x.dtype) for name, x in stored.items()}
    )
