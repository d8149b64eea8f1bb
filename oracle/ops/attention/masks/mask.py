"""What attention needs to know of a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from oracle.core.op import SWITCH, Condition, Config
from oracle.core.paged.case import P, PagedCase
from oracle.core.paged.placement import Placement
from oracle.core.sizes import Size, fewer

TILES = (16, 32, 64, 128, 256)
HIDDEN_FILLS = (None, "large", "nan", "nan", "nan", "inf")  # of the slots that no query sees
Position = TypeVar("Position", int, Tensor)


class Packing(NamedTuple):
    """What a mask needs of a batch to make its arguments."""

    tables: Sequence[Tensor]  # each sequence's `Mask.table`, if a mask has them
    placement: Placement
    padding_seqs: int


class Mask:
    """A rule for which keys a query sees, with the values that one case gives it.

    A case has every mask of its op, also those that are off. The defaults here hide nothing.
    """

    name: ClassVar[str]  # of the kernel's argument
    axis: ClassVar[Sequence[bool]] = SWITCH  # what a configuration draws for it
    switches: ClassVar[Sequence[str]] = ()  # further features, which mean nothing without it
    forms: ClassVar[Sequence[str]] = ()  # further arguments that belong to it
    excludes: ClassVar[Sequence[str]] = ()  # the features that it is never drawn with

    # What it shows.

    def sees(self, position: Tensor, key: Tensor) -> Tensor | bool:
        """Whether the query at each position sees each key. The two broadcast."""
        return True

    def opens(self, position: Tensor, key: Tensor) -> Tensor | bool:
        """The keys that it shows whatever the other masks say."""
        return False

    def oldest(self, position: Position) -> Position:
        """No key before this one is seen, from this position or a later one. It may be negative."""
        return 0 * position

    def stop(self, position: int, keys: int) -> int:
        """No key from this one on is seen, from this position or an earlier one."""
        return keys

    def widened(self, seen: range, queries: range, keys: int) -> range:
        """The keys within which these queries see, once it has opened what it opens."""
        return seen

    def table(self, case: PagedCase, queries: int, keys: int, turn: int) -> Tensor | None:
        """For a mask that is data: [queries, keys] of the case's `turn`th distinct sequence."""
        return None

    def fitted(self, table: Tensor) -> Tensor | None:
        """The nearest `table` that keeps to the case, for one that was cut from a recording."""
        return None

    def hides_slots(self, case: PagedCase) -> bool:
        """Whether its table may hide a key from every query of the sequence."""
        return False

    # The kernel's arguments, in both directions.

    @classmethod
    def argument_names(cls) -> tuple[str, ...]:
        return cls.name, *cls.switches, *cls.forms

    def arguments(self, case: PagedCase, packing: Packing) -> dict[str, object]:
        """What the kernel may name: each a value, or a function that makes it."""
        return {self.name: getattr(case, self.name)}

    def read(self, case: P, given: Mapping[str, object]) -> P:
        """The case with this mask as a caller's own arguments have it."""
        raise NotImplementedError

    def read_tables(self, case: PagedCase, given: Mapping[str, object]) -> list[Tensor] | None:
        """Each sequence's `table`, from a caller's own arguments."""
        return None

    def validate(self, case: PagedCase) -> None:
        """Raise `UsageError` if the mask's values are out of range."""

    def refusal(self) -> str | None:
        """Why no kernel need take these values, although they have a meaning."""
        return None

    # Drawing.

    @property
    def irregular(self) -> bool:
        """Whether it has edges that `edges` does not list. The edge probe finds them."""
        return False

    @classmethod
    def allows(cls, config: Config) -> bool:
        """Whether the mask goes with the other features of this configuration."""
        return not any(map(config.get, cls.excludes if config.get(cls.name) else cls.switches))

    def draw(self, rng: Random, case: P, config: Config) -> P:
        """The case with this mask drawn to suit its lengths."""
        return case

    def draw_last(self, rng: Random, case: P, size: Size) -> P:
        """The same for a mask whose cost depends on all the rest of the case."""
        return case

    def edges(self, position: Tensor) -> list[Tensor]:
        """Keys for a needle to point at. A new mask gives none when off, or saved cases change."""
        return []

    def moved(self, case: P) -> P:
        """The case with other contents in this mask's tensors, where a new seed gives none."""
        return case

    def alone(self, case: P, table: Tensor | None) -> P:
        """A case of the sequence at hand, or of a part of it, with this mask as it has it."""
        return case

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
    """Whether each position sees each key: if all of these masks show it, or one opens it."""
    shown = [mask.sees(position, key) for mask in masks]
    every = key.new_ones((*position.shape[:-1], len(key)), dtype=torch.bool)
    seen = functools.reduce(_both, shown, every if table is None else table)
    return functools.reduce(_either, (mask.opens(position, key) for mask in masks), seen)


def _both(seen: Tensor, other: Tensor | bool) -> Tensor:
    return seen if other is True else seen & other


def _either(seen: Tensor, other: Tensor | bool) -> Tensor:
    return seen if other is False else seen | other


def later_tokens_cut(case: P) -> Iterator[tuple[str, P]]:
    """A lone sequence without its last tokens: for a mask that is tied to positions."""
    for new, total in case.lengths if len(case.lengths) == 1 else ():
        for count in fewer(new):
            yield "later tokens", case.with_lengths([(count, total - new + count)])


@dataclass(frozen=True)
class Viewpoint:
    """One query before the keys of its sequence, as much as a mistake needs of it."""

    masks: Sequence[Mask]
    position: int
    past: int  # the cached keys, before the sequence's first query
    keys: int
    page_size: int
    sequence: int
    tables: Sequence[Tensor]  # of every sequence, if a mask has them
    never_cached: bool  # the kernel assumes `no_prefix`
    given: Callable[[str], Tensor] | None = None  # its row of an argument, unless that is recorded

    @property
    def key(self) -> Tensor:
        return torch.arange(self.keys)

    @property
    def index(self) -> int:
        """Its place among the sequence's queries."""
        return self.position - self.past

    @functools.cached_property
    def seen(self) -> Tensor:
        return self.seen_from(self.position)

    def seen_from(self, position: int) -> Tensor:
        """What the query would see if it had this position."""
        row = self.tables[self.sequence][self.index] if self.tables else None
        return visible(self.masks, torch.tensor([position]), self.key, row)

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
