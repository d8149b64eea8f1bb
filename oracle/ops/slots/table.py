"""Ragged ops on a `block_table` [seqs, width]: where in its row each sequence's tokens lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.op import Condition
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.spec.case import DefinedCase
from oracle.spec.ragged import RaggedCase, RaggedOp
from oracle.spec.shrinking import Batch

_ALIGNED_TOKENS = 128  # of a row of the table, under the waiver `padded_table`


@dataclass(frozen=True, kw_only=True)
class TableCase(RaggedCase):
    # The position of each sequence's first row. Without any, each ends where the table does.
    firsts: tuple[int, ...] = ()

    @property
    def room(self) -> int:
        """The tokens that a row of the table has pages for."""
        return self.sizes["width"] * self.sizes["page_size"]

    @property
    def batch(self) -> Batch:
        lengths, room = self.lengths, self.room
        return list(zip(lengths, self.firsts or [max(room - n, 0) for n in lengths], strict=True))

    @property
    def first_positions(self) -> Tensor:
        return torch.tensor([first for _, first in self.batch])

    @property
    def least_width(self) -> int:
        return -(-max(map(sum, self.batch)) // self.sizes["page_size"]) or 1

    def with_batch(self, batch: Batch, padding: int | None = None) -> Self:
        """The table widens if it must."""
        other = super().with_batch(batch, padding).but(firsts=tuple(first for _, first in batch))
        return other.having(width=max(self.sizes["width"], other.least_width))

    def having(self, **values: object) -> Self:
        other = super().having(**values)
        return other if other.segments else other.but(firsts=())

    def validate(self) -> None:
        super().validate()
        require(len(self.firsts) in (0, len(self.segments)), "firsts needs one for each segment")
        require_range("the least of the firsts", min(self.firsts, default=0), 0, 2**31 - 1)
        if self.segments:
            require_range("width", self.sizes["width"], self.least_width, 2**31)


T = TypeVar("T", bound=TableCase)


class TableOp(RaggedOp[T]):
    case_base: ClassVar[type[DefinedCase]] = TableCase
    members = ("length", "first position")

    def draw_shape(self, rng: Random, case: T, size: Size) -> T:
        case = super().draw_shape(rng, case, size)
        short = rng.randrange(case.sizes["page_size"]) if chance(rng, 0.5) else 0
        return self.draw_firsts(rng, case, case.room - short)

    def draw_firsts(self, rng: Random, case: T, end: int) -> T:
        """Sequences begin at 0, or begin or end beside an edge. One of them ends at `end`."""
        edges = [0, *(edgy(rng, end, 1, [case.sizes["page_size"]]) for _ in range(6))]
        firsts = [rng.choice(edges) - rng.choice((0, n)) for n in case.lengths]
        firsts[rng.choice((-1, rng.randrange(len(firsts))))] = end
        pairs = zip(case.lengths, firsts, strict=True)
        return case.with_batch([(n, max(min(first, end - n), 0)) for n, first in pairs])

    def twin(self, case: T) -> T:
        """The sequences also change places."""
        return super().twin(case.with_batch(case.batch[::-1]) if case.segments else case)

    def conditions(self, case: T) -> Iterator[Condition[T]]:
        """Those of the table are listed only for a kernel that waives them."""
        yield from super().conditions(case)
        if "padded_table" in self.waived and case.segments and case.room % _ALIGNED_TOKENS:
            widths = range(case.sizes["width"], case.sizes["width"] + _ALIGNED_TOKENS)
            width = next(n for n in widths if n * case.sizes["page_size"] % _ALIGNED_TOKENS == 0)
            phrase = f"a block_table of no multiple of {_ALIGNED_TOKENS} tokens"
            yield Condition("narrow_table", phrase, case.having(width=width), "padded_table")
        if "no_prefix" in self.waived and any(case.firsts):
            fresh = case.with_batch([(length, 0) for length in case.lengths])
            yield Condition("prefix", "tokens after cached ones", fresh, "no_prefix")

    def resizable(self) -> list[str]:
        return [name for name in super().resizable() if name != "width"]

    def smaller(self, case: T) -> Iterator[tuple[str, T]]:
        yield from super().smaller(case)
        for width in fewer(case.sizes["width"], case.least_width):
            yield "width", case.having(width=width)

    def reconfigure(self, case: T, axis: str, value: Any) -> T:
        """A recorded call has no segments, and its table fits only its own page size."""
        other = super().reconfigure(case, axis, value)
        return other.with_batch(case.batch) if case.segments else case
