"""What a cache must hold after a write."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.compare import Score, same_bits
from oracle.core.expectations import Exact, Expectation, Nearest
from oracle.core.formats import bits
from oracle.core.paged.op import PagedOp
from oracle.core.paged.pool import cache_names, slot_index

STORED = ("stored_key", "stored_value")  # the written slots, in the order of their tokens


def expect_stored(given: Tensor, dtype: torch.dtype, scale: float) -> Expectation:
    """A copy is exact. Anything else is a nearest value to given / scale."""
    return Exact(given) if dtype == given.dtype else Nearest(given.double() / scale)


def judge_stored(name: str, stored: Tensor, given: Tensor, scale: float) -> Score:
    return expect_stored(given, stored.dtype, scale).check(name, {name: stored})


def stored_by_caller(
    op: PagedOp, arguments: Mapping[str, object], after: Mapping[str, Tensor], slots: Tensor
) -> dict[str, Tensor]:
    """What a caller's own write left in these slots. Any other change is a `Violation`.

    The caches among the arguments are copies from before the write.
    """
    before = {name: op.given(arguments, name) for name in cache_names(op.layout)}
    aliased = any(after[name].data_ptr() == old.data_ptr() for name, old in before.items())
    require(not aliased, "pass clones of the caches from before the write as arguments")
    undone = {name: after[name].clone() for name in before}
    head_size = op.given(arguments, "key", 3).shape[2]
    old, new = (op.adopt_cache([*x.values()], head_size, arguments) for x in (before, undone))
    require((slots < old[0].shape[:2].numel()).all(), "a slot lies outside the cache")
    require(len(slots.unique()) == len(slots), "two tokens have the same slot")
    stored = {}
    for name, then, now in zip(STORED, old, new, strict=True):
        index = slot_index(now, slots)
        stored[name] = bits(now)[index].cpu().view(now.dtype)
        bits(now)[index] = bits(then)[index]
    for name, tensor in undone.items():
        same_bits(name, tensor, before[name])
    return stored
