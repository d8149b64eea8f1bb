"""What a cache must hold after a write."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.compare import Score, same_bits
from oracle.core.expectations import Exact, Expectation, Expectations, Nearest
from oracle.core.formats import bits
from oracle.core.paged.case import PagedCase
from oracle.core.paged.op import PagedOp
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import slot_index

STORED = ("stored_key", "stored_value")  # the written slots, in the order of their tokens


def expect_stored(given: Tensor, dtype: torch.dtype, scale: float | Tensor) -> Expectation:
    """A copy is exact. Anything else is a nearest value to given / scale."""
    return Exact(given) if dtype == given.dtype else Nearest(given.double() / scale)


def judge_stored(name: str, stored: Tensor, given: Tensor, scale: float | Tensor) -> Score:
    return expect_stored(given, stored.dtype, scale).check(name, {name: stored})


def expect_written(case: PagedCase, key: Tensor, value: Tensor) -> Expectations:
    """Each part of K, and then of V, once these tokens are written."""
    k, v = case.formats
    return {**k.expectations(STORED[0], key), **v.expectations(STORED[1], value)}


def stored_by_caller(
    op: PagedOp,
    case: PagedCase,
    placement: Placement,
    arguments: Mapping[str, object],
    after: Mapping[str, Tensor],
    slots: Tensor,
) -> dict[str, Tensor]:
    """What a caller's own write left in these slots. Any other change is a `Violation`.

    The caches among the arguments are copies from before the write.
    """
    before = {name: op.given(arguments, name) for name in after}
    aliased = any(after[name].data_ptr() == old.data_ptr() for name, old in before.items())
    require(not aliased, "pass clones of the caches from before the write as arguments")
    undone = {name: after[name].clone() for name in before}
    old, new = (op.adopt_sides(case, placement.num_pages, x) for x in (before, undone))
    require((slots < placement.num_pages * case.page_size).all(), "a slot lies outside the cache")
    require(len(slots.unique()) == len(slots), "two tokens have the same slot")
    stored: dict[str, Tensor] = {}
    for name, then, now in zip(STORED, old, new, strict=True):
        stored |= zip([name + part for part in now.format.parts], now.raw(slots), strict=True)
        for source, view in zip(then.parts, now.parts, strict=True):
            bits(view)[slot_index(view, slots)] = bits(source)[slot_index(source, slots)]
    for name, tensor in undone.items():
        same_bits(name, tensor, before[name])
    return stored
