"""What a keyword of `oracle.op` can say of an axis or a tensor, beyond a list of values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Below:
    """An integer tensor holds indices from 0 up to `limit`, an axis or an expression of axes.

    They repeat, and the first and the last occur, unless they are `distinct`.
    """

    limit: str
    distinct: bool = False


@dataclass(frozen=True)
class Pool:
    """A tensor's first axis counts slots, of which only those in `indexed_by` are in use.

    The other slots hold NaN and must not change, and the slots in use may lie past element 2^31.
    """

    indexed_by: str
    distinct: bool = True  # in a pool that is only read, a slot may be named more than once


@dataclass(frozen=True)
class Offsets:
    """An integer tensor [seqs + 1] cuts the axis `of` into sequences. It rises from 0."""

    of: str
    padding: int = 0  # how many entries of the axis may lie past the last sequence


@dataclass(frozen=True)
class Axis:
    """How the sizes of an axis are drawn. By default it takes any size from 1 on."""

    values: Sequence[int] | Sequence[tuple[int, ...]] = ()  # the only sizes that are valid
    usual: Sequence[int] = ()  # the sizes to draw, though others are valid too
    batch: bool = False  # its entries do not affect each other, and there may be none
    most: int = 0  # no larger size is drawn, and the largest cases have this one
    of: str = ""  # the axes that each tuple in `values` sets together, such as "q_heads kv_heads"
    field: str = ""  # its name in a saved case, if that is another

    @property
    def listed(self) -> Sequence[int] | Sequence[tuple[int, ...]]:
        return self.values or self.usual


axis, below, offsets, pool = Axis, Below, Offsets, Pool  # as `oracle` exports them
