"""Recorded cache writes. A file holds the keys and values, and the case their runs of slots."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import cast

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import torch_dtype
from oracle.core.paged.formats.blocks import BlockScaled
from oracle.core.paged.forms import number, table_form
from oracle.core.paged.placement import positions
from oracle.core.recorded.arrays import Call
from oracle.core.recorded.excerpt import Tensors, converted, pick
from oracle.core.recorded.op import Fields
from oracle.core.recorded.paged import Cache, PagedExcerpt, RecordedPaged, pool_fields
from oracle.core.sizes import Size, edgy
from oracle.declare import dtype_name
from oracle.ops.cache_write.case import Write, WriteCase, build
from oracle.ops.cache_write.op import CacheWrite


@dataclass(frozen=True, kw_only=True)
class WriteExcerpt(PagedExcerpt, WriteCase):
    pass


class RecordedWrite(RecordedPaged[WriteExcerpt, Write], CacheWrite, records=["cache_write"]):  # type: ignore[misc]
    excerpt_type = WriteExcerpt
    infinities = (-math.inf, math.inf)  # a write stores or saturates them
    scaled = ("key", "value")

    def holds(self, case: WriteExcerpt) -> Mapping[str, int]:
        return dict.fromkeys(self.scaled if case.formats[1].parts else ["key"], 3)

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        key = self.given(call.given, "key", 3)
        value = key if self.has_rows else self.given(call.given, "value", 3)
        _, kv_heads, head_size = key.shape
        told = {name: call.given[name] for name in call.given.keys() & {"page_size"}}
        cache = Cache(self, call, head_size, {"kv_heads": kv_heads} | told)
        size = cache.page_size
        given = table_form(call.given, size)
        slots, position = self._slots(cast(Mapping[str, Tensor], given), len(key), size)
        require(len(slots) <= len(value) == len(key), "key, value and slots must match")
        real = torch.nonzero(slots >= 0)[:, 0]
        require(len(real), "it has no tokens")
        padding = (slots >= 0).cumsum(0)[slots < 0].tolist()
        query_lens, seq_lens = _runs(slots[real], position[real], size)
        fields = {
            "dtype": dtype_name(key.dtype),
            "cache_dtype": "auto" if cache.k.dtype == key.dtype else dtype_name(cache.k.dtype),
            "heads": (kv_heads, kv_heads),
            "head_size": head_size,
            "value_size": value.shape[2],
            "page_size": size,
            "query_lens": query_lens,
            "seq_lens": seq_lens,
            "padding": tuple(padding),
            **{name: number(given, name) for name in ("k_scale", "v_scale")},
            **pool_fields(slots[real] // size, cache.k.shape[1:].numel()),
            **self.format_fields(cache.v, given),
        }
        return fields, {"key": key[real], "value": value[real]}

    def _slots(
        self, given: Mapping[str, Tensor], rows: int, page_size: int
    ) -> tuple[Tensor, Tensor]:
        """Each row's slot, and its position: in its sequence if that is told, else in its page."""
        if "slots" in given:
            slots = self.given(given, "slots", 1).long()
        elif "slices" in given:
            count = given.get("num_slices", given.get("num_slices_tensor"))
            slots = torch.full((rows,), -1)
            for slot, row, length in given["slices"].T[: count and int(count)].tolist():
                slots[row : row + length] = torch.arange(slot, slot + length)
        else:
            sequence, position = self._places(given, rows)
            pages = self.given(given, "block_table", 2)[sequence, position // page_size].long()
            slots = pages * page_size + position % page_size
            return slots.masked_fill((sequence < 0) | (position < 0), -1), position
        return slots, slots % page_size

    def _places(self, given: Mapping[str, Tensor], rows: int) -> tuple[Tensor, Tensor]:
        """Each row's sequence, and its position there."""
        if "batch_indices" in given:
            sequence = given["batch_indices"].long()
        else:
            counts = given["query_start"].diff() if "query_start" in given else torch.ones(rows)
            sequence = torch.repeat_interleave(counts.long())
        if "positions" in given:
            return sequence, given["positions"].long()[: len(sequence)]
        stops = self.given(given, "seq_lens", 1).long()
        begins = stops - sequence.bincount(minlength=len(stops))
        return sequence, positions(begins.tolist(), stops.tolist())[1]

    def select(self, case: WriteExcerpt, tensors: Tensors) -> Tensors:
        index, lanes = (case.entries()[0], case.head_ids(1)), (case.head_size, case.v_lanes)
        dtype = torch_dtype(case.dtype)
        sides = zip(self.holds(case), lanes, strict=False)
        return {name: converted(pick(tensors[name], *index, n), dtype) for name, n in sides}

    def assemble(self, case: WriteExcerpt, tensors: Tensors) -> Write:
        write = build(case.but(probe="normal"))  # which fills the padding rows and the old tokens
        for name in self.holds(case):
            getattr(write, name)[write.slots >= 0] = tensors[name]
        return replace(write, case=case)

    def mismatch(self, case: WriteExcerpt) -> str | None:  # type: ignore[override]
        infinite = case.recorded and any(self.summary(case).not_finite.values())
        if infinite and isinstance(case.formats[0], BlockScaled):
            return "the recorded tokens hold NaN or infinity, for which there is no scale"
        return super().mismatch(case)

    def adapted(self, case: WriteExcerpt) -> WriteExcerpt:
        trailing = min(case.padding, default=0) >= sum(case.query_lens)
        padded = self.by_slot or (trailing and self.kernel.names("slices"))
        kept = padded and "no_padding_slots" not in self.waived
        return super().adapted(case if kept else case.but(padding=()))

    def part(self, rng: Random, case: WriteExcerpt, size: Size | None) -> WriteExcerpt:
        if not size:
            return case
        chosen = rng.choices(case.stretches, k=rng.randint(1, 8))
        batch = [each.ending(edgy(rng, each.new)) for each in chosen]
        case = case.with_stretches([each.last_new(edgy(rng, min(each.new, 300))) for each in batch])
        return case.but(padding=case.padding[:8])


def _runs(slots: Tensor, position: Tensor, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Tokens in adjacent slots, or across the end of a page, count as one sequence."""
    turning = (slots[:-1] % size == size - 1) & (slots[1:] % size == 0)
    following = (position.diff() == 1) | (position < size).all()
    goes_on = ((slots.diff() == 1) | turning) & following
    first = torch.nonzero(torch.cat([torch.tensor([True]), ~goes_on]))[:, 0]
    counts = first.diff(append=torch.tensor([len(slots)]))
    return tuple(counts.tolist()), tuple((position[first] + counts).tolist())
