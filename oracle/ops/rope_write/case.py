"""The recipe of one rotation and write, and the tensors that it builds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oracle.ops.cache_write import case as writes
from oracle.ops.cache_write.case import Write, WriteCase
from oracle.ops.rope.case import RopeCase, Rotary, Rotation, Table, draw_positions, draw_table
from oracle.spec.probes import within_half


@dataclass(frozen=True, kw_only=True)
class RopeWriteCase(Rotary, WriteCase):
    """`probe` gives the values. q and k are normal, times powers of two from `exponents`."""

    exponents: tuple[int, int] = (0, 0)
    cached_positions: bool = False  # each token's position is its place in its sequence

    @property
    def last_position(self) -> int:
        if not self.cached_positions:
            return super().last_position
        return max((total - 1 for new, total in self.lengths if new), default=0)

    @property
    def q_and_k(self) -> RopeCase:
        return RopeCase(
            dtype=self.dtype,
            seed=self.seed,
            tokens=self.rows,
            heads=self.heads,
            head_size=self.head_size,
            interleaved=self.interleaved,
            exponents=within_half(self.exponents) if self.stored == torch.half else self.exponents,
        )

    def validate(self) -> None:
        super().validate()
        self.q_and_k.validate()


@dataclass(frozen=True)
class RotatedWrite(Write):
    """A write whose `key` is k, which has yet to be rotated."""

    case: RopeWriteCase
    q: Tensor
    positions: Tensor
    table: Table

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.case.q_and_k, self.q, self.key, self.positions, self.table)


def build(case: RopeWriteCase) -> RotatedWrite:
    q, k = (case.q_and_k.values(name, n) for name, n in zip("qk", case.heads, strict=True))
    write = replace(writes.build(case), key=k)
    positions = (
        write.position.clamp(min=0) if case.cached_positions else draw_positions(case, case.rows)
    )
    return RotatedWrite(**vars(write), q=q, positions=positions, table=draw_table(case, positions))
