"""Real head counts, as a kernel's declaration spells them."""

from __future__ import annotations

from oracle.core.op import Op

# These ops see only the query heads (0) or only the KV heads (1) of a declared pair.
_ONE_SIDE = {"cache_write": 1, "copy_pages": 1, "merge_states": 0, "mla_attention": 0}


def declared_heads(op: Op, heads: tuple[int, int]) -> tuple[int, int]:
    """The pair that stands for these heads among the op's own, and otherwise `heads`."""
    if (side := _ONE_SIDE.get(op.name)) is None or not op.options.heads:
        return heads
    pairs = op.axes()["heads"]
    return heads if heads in pairs else next((x for x in pairs if x[side] == heads[side]), heads)
