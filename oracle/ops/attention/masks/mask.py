"""What attention needs to know of a mask."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from oracle.core.op import SWITCH, Condition, Config
from oracle.core.paged.case import P, PagedCase
from oracle.core.sizes import Size

TILES = (16, 32, 64, 128, 256)
Position = TypeVar("Position", int, Tensor)


class Mask:
    """A rule for which keys a query sees, with the values that one case gives it.

    A case has every mask of its op, also those that are off. The defaults here hide nothing.
    """

    name: ClassVar[str]  # of the kernel's argument
    axis: ClassVar[Sequence[bool]] = SWITCH  # what a configuration draws for it

    # What it shows.

    def sees(self, position: Tensor, key: Tensor) -> Tensor | bool:
        """Whether the query at each position sees each key. The two broadcast."""
        return True

    def oldest(self, position: Position) -> Position:
        """No key before this one is seen, from this position or a later one. It may be negative."""
        return 0 * position

    def stop(self, position: int, keys: int) -> int:
        """No key from this one on is seen, from this position or an earlier one."""
        return keys

    def table(self, case: PagedCase, queries: int, keys: int, turn: int) -> Tensor | None:
        """For a mask that is data: [queries, keys] of the case's `turn`th distinct sequence."""
        return None

    # The kernel's arguments, in both directions.

    def argument(self, case: PagedCase, tables: Sequence[Tensor]) -> object:
        """What the kernel gets under `name`. `tables` has each sequence's `table`."""
        return getattr(case, self.name)

    def read(self, case: P, given: Mapping[str, object]) -> P:
        """The case with this mask as a caller's own arguments have it."""
        raise NotImplementedError

    def read_table(self, given: Mapping[str, object], rows: slice, keys: int) -> Tensor | None:
        """The `table` of the sequence with these rows of q, from a caller's own arguments."""
        return None

    def validate(self, case: PagedCase) -> None:
        """Raise `UsageError` if the mask's values are out of range."""

    # Drawing.

    @staticmethod
    def allows(config: Config) -> bool:
        """Whether the mask goes with the other features of this configuration."""
        return True

    def draw(self, rng: Random, case: P, config: Config) -> P:
        """The case with this mask drawn to suit its lengths."""
        return case

    def draw_last(self, rng: Random, case: P, size: Size) -> P:
        """The same for a mask whose cost depends on all the rest of the case."""
        return case

    def edges(self, position: Tensor) -> list[Tensor]:
        """Keys for a needle to point at. A new mask gives none when off, or saved cases change."""
        return []

    # Shrinking and words.

    def steps(self) -> list[int]:
        """The lengths at whose multiples something changes."""
        return []

    def without(self, case: P) -> P:
        """The case as it is drawn for a kernel that does not name this mask."""
        return case

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        return iter(())

    def smaller(self, case: P) -> Iterator[tuple[str, P]]:
        return iter(())

    def nearby(self, case: P) -> Iterator[tuple[str, P]]:
        return iter(())

    def words(self) -> list[str]:
        """Its part in the description of a case."""
        return []

    # Explaining.

    def varied(self, case: P, step: int) -> P:
        """The case with other values of this mask, on which rival mistakes differ."""
        return case

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        """The mistakes that kernels make in this mask: a cause, a sentence and what is seen."""
        return iter(())


M = TypeVar("M", bound=Mask)


def visible(masks: Sequence[Mask], position: Tensor, key: Tensor, table: Tensor | None) -> Tensor:
    """Whether each position sees each key under all of these masks."""
    shown = [mask.sees(position, key) for mask in masks]
    every = key.new_ones((*position.shape[:-1], len(key)), dtype=torch.bool)
    return functools.reduce(operator.and_, shown, every if table is None else table)


@dataclass(frozen=True)
class Viewpoint:
    """One query before the keys of its sequence, as much as a mistake needs of it."""

    masks: Sequence[Mask]
    position: int
    past: int  # the cached keys, before the sequence's first query
    keys: int
    page_size: int
    table: Tensor | None  # the query's row of it
    never_cached: bool  # the kernel assumes `no_prefix`

    @property
    def key(self) -> Tensor:
        return torch.arange(self.keys)

    @functools.cached_property
    def seen(self) -> Tensor:
        return visible(self.masks, torch.tensor([self.position]), self.key, self.table)

    def own(self, kind: type[M]) -> M:
        """A mistake is also tested on other cases, whose masks have other values."""
        return next(mask for mask in self.masks if isinstance(mask, kind))

    def seen_under(self, other: Mask) -> Tensor:
        """What the query would see with this mask in place of its own of that kind."""
        masks = [other if mask.name == other.name else mask for mask in self.masks]
        return replace(self, masks=masks).seen


Rule = Callable[[Viewpoint], Tensor]  # how often each key is counted


def units(*larger: int) -> dict[str, int | None]:
    """The page and the usual tiles, by their names in a sentence."""
    return {"page": None} | {f"tile of {size}": size for size in (*TILES, *larger)}
