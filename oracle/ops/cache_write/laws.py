"""Each token's write is its own, however the engine batches the tokens."""

from __future__ import annotations

from dataclasses import replace

from oracle.core.caller import Caller
from oracle.core.formats import bits
from oracle.ops.cache_write.case import Write, WriteCase

_PER_ROW = ("key", "value", "slots", "sequence", "position")


def alone_against_batched(caller: Caller, case: WriteCase) -> None:
    """The first sequence alone is stored as it is in the batch."""
    write: Write = caller.op.build(case)
    together = caller.call(write)
    first = case.with_lengths(case.lengths[:1]).but(padding=())
    if caller.op.refusal(first) or first == case:
        return
    rows = write.sequence == 0
    placement = replace(write.placement, table=write.placement.table[:1])
    own = {name: getattr(write, name)[rows] for name in _PER_ROW}
    alone = caller.call(replace(write, case=first, placement=placement, **own))
    kept, stored = rows[write.slots >= 0], caller.op.defined(write, together)
    caller.agree(
        "batch_invariant", alone, {name: bits(x)[kept].view(x.dtype) for name, x in stored.items()}
    )
