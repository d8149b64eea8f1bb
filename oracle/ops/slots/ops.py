"""The `slot_mapping` and `key_slots` ops. They are judged exactly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.case import require_range
from oracle.core.op import Condition
from oracle.core.sizes import PAGE_SIZES, Size, chance
from oracle.core.stream import Stream
from oracle.ops.slots.explain import wrong_slots
from oracle.ops.slots.table import TableCase, TableOp
from oracle.reference import slots
from oracle.spec.case import Tensors
from oracle.spec.definition import op
from oracle.spec.keywords import Axis, Offsets

if TYPE_CHECKING:
    from jaxtyping import Int32, Int64

_SMALL_POOL_BITS = 15
_WIDEST = 2**17
_SEQS, _LONG = Axis(most=1024), Axis(most=_WIDEST)
_PAGES = Axis((*PAGE_SIZES, 2, 3, 1024))


@op(query_start=Offsets("rows", 16_384), seqs=_SEQS, width=_LONG, rows=_LONG, page_size=_PAGES)
def slot_mapping(
    block_table: Int32[Tensor, "seqs width"],
    query_start: Int32[Tensor, " seqs+1"],
    positions: Int64[Tensor, " rows"],
    page_size: int,
) -> Int64[Tensor, " rows"]:
    return slots.slot_mapping(block_table, query_start, positions, page_size)


@op(kv_indptr=Offsets("keys"), seqs=_SEQS, width=_LONG, keys=_LONG, page_size=_PAGES)
def key_slots(
    block_table: Int32[Tensor, "seqs width"],
    kv_indptr: Int32[Tensor, " seqs+1"],
    page_size: int,
    first_key: Int32[Tensor, " seqs"] | None = None,
) -> Int64[Tensor, " keys"]:
    return slots.key_slots(block_table, kv_indptr, page_size, first_key)


@dataclass(frozen=True, kw_only=True)
class SlotsCase(TableCase):
    page_bits: int = _SMALL_POOL_BITS  # page ids lie below 2^page_bits
    trees: bool = False  # whether the positions of `slot_mapping` are those of trees of drafts

    def validate(self) -> None:
        super().validate()
        require_range("page_bits", self.page_bits, 1, 31)


@slot_mapping.prepare
@key_slots.prepare
def page_ids(
    case: SlotsCase, seqs: int, width: int, page_size: int, random: Stream
) -> dict[str, Tensor]:
    """Page 0 and the last one are as real as any other.

    It names `page_size`, so that a recorded call keeps its own.
    """
    lot, last = random.integers(32 << case.page_bits, seqs, width), 2**case.page_bits - 1
    ids, kind = lot >> 5, lot & 31
    return {"block_table": ids.masked_fill_(kind == 0, 0).masked_fill_(kind == 1, last)}


@slot_mapping.prepare
def token_positions(case: SlotsCase, rows: int, random: Stream) -> dict[str, Tensor]:
    """They count on or, in a tree of drafts, repeat and fall back. Stale ones are anywhere."""
    positions = random.integers(case.room, rows)
    seq = torch.repeat_interleave(case.offsets().diff())
    index = torch.arange(len(seq)) - case.offsets()[seq]
    if case.trees:
        index = random.integers(2**31, len(seq)) % (index + 1)
    positions[: len(seq)] = (case.first_positions[seq] + index).clamp(max=case.room - 1)
    return {"positions": positions}


@key_slots.prepare
def first_keys(case: SlotsCase) -> dict[str, Tensor]:
    return {"first_key": case.first_positions}


@key_slots.requires
def keys_fit_the_table(keys: int, seqs: int, width: int, page_size: int) -> bool:
    return keys <= seqs * width * page_size


class Slots(TableOp[SlotsCase]):
    case_base = SlotsCase

    def draw_shape(self, rng: Random, case: SlotsCase, size: Size) -> SlotsCase:
        """A few long rows cost little, and with large pages their positions pass 2^24."""
        case = super().draw_shape(rng, case, size)
        wide = case.having(width=_WIDEST)
        if case.sizes["seqs"] > 4 or not chance(rng, 0.5 if wide.room > 2**24 else 0.1):
            return case
        # Before the table's last page, a column that is rounded up is not hidden by a clamp.
        return self.draw_firsts(rng, wide, wide.room - rng.choice((0, 1)) * case.sizes["page_size"])

    def draw_values(self, rng: Random, case: SlotsCase) -> SlotsCase:
        bits = rng.choice((16, 17, 24, 25, 31, 31, 31) if chance(rng, 0.4) else (4, 15, 15))
        drawn = super().draw_values(rng, case)
        return drawn.but(probe="normal", exponents=(0, 0), page_bits=bits)

    def conditions(self, case: SlotsCase) -> Iterator[Condition[SlotsCase]]:
        if case.page_bits > _SMALL_POOL_BITS:
            small, phrase = case.but(page_bits=_SMALL_POOL_BITS), f"page ids to 2^{case.page_bits}"
            yield Condition("high_page_ids", phrase, small, "small_pool")
        yield from super().conditions(case)

    def waivers_needed(self, inputs: Tensors[SlotsCase]) -> set[str]:
        high = (inputs.tensors["block_table"] >= 2**_SMALL_POOL_BITS).any()
        return super().waivers_needed(inputs) | ({"small_pool"} if high else set())

    def smaller(self, case: SlotsCase) -> Iterator[tuple[str, SlotsCase]]:
        yield from super().smaller(case)
        yield from (("page ids", case.but(page_bits=n)) for n in range(4, case.page_bits))


@slot_mapping.extend
class SlotMapping(Slots):
    def draw_values(self, rng: Random, case: SlotsCase) -> SlotsCase:
        return super().draw_values(rng, case).but(trees=chance(rng, 0.3))

    def conditions(self, case: SlotsCase) -> Iterator[Condition[SlotsCase]]:
        yield from super().conditions(case)
        if case.trees:
            yield Condition("draft_trees", "positions that do not count on", case.but(trees=False))


@key_slots.extend
class KeySlots(Slots):
    def draw_values(self, rng: Random, case: SlotsCase) -> SlotsCase:
        drawn = super().draw_values(rng, case)
        return drawn if drawn.given else drawn.with_batch([(n, 0) for n in drawn.lengths])


slot_mapping.explains(wrong_slots)
key_slots.explains(wrong_slots)
