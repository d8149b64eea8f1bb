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

    Those indices are distinct. The other slots hold NaN and must not change, and the slots in use
    may lie past element 2^31.
    """

    indexed_by: str


@dataclass(frozen=True)
class Axis:
    """How the sizes of an axis are drawn. By default it takes any size from 1 on."""

    values: Sequence[int] | Sequence[tuple[int, ...]] = ()  # the only sizes that are valid
    usual: Sequence[int] = ()  # the sizes to draw, though others are valid too
    batch: bool = False  # its entries do not affect each other, and there may be none
    of: str = ""  # the axes that each tuple in `values` sets together, such as "q_heads kv_heads"
    field: str = ""  # its name in a saved case, if that is another

    @property
    def listed(self) -> Sequence[int] | Sequence[tuple[int, ...]]:
        return self.values or self.usual


axis, below, pool = Axis, Below, Pool  # as `oracle` exports them
