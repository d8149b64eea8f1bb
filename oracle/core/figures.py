"""What `Finding.picture` holds. No torch.

A row of numbers is one string, which keeps a report small and lets it hold inf and nan.
"""

from __future__ import annotations

from dataclasses import dataclass

# The state of a slot, from the least remarkable on. A cell of several slots shows the most.
NO_KEY, MASKED, SEEN, TWICE, EXTRA, MISSED = STATES = "_.=2+-"


@dataclass(frozen=True)
class Page:
    """A page of the pool. `first` is its first key, or None if it is not the sequence's."""

    page: int
    first: int | None
    cells: str


@dataclass(frozen=True)
class Keys:
    """The slots that one query should give weight, and those that it did."""

    query: str
    keys: int
    page_size: int
    slots_per_cell: int
    pages: list[Page]
    pages_left_out: int


@dataclass(frozen=True)
class Errors:
    """The worst error over its bound in each block of `steps` rows and columns of a result.

    An `exact` result has no bound: a block is 0, or inf if it has a wrong element.
    """

    result: str
    axes: list[str]
    shape: list[int]
    steps: list[int]
    exact: bool
    rows: list[str]


@dataclass(frozen=True)
class Lanes:
    """The values around the worst one, along the last axis from index `first` on."""

    place: str
    first: int
    got: str
    expected: str
    bound: str


@dataclass(frozen=True)
class Stray:
    """A write at `offset` from the start of a buffer that spans `size` elements."""

    buffer: str
    size: int
    offset: int


@dataclass(frozen=True)
class Picture:
    keys: Keys | None = None
    errors: Errors | None = None
    lanes: Lanes | None = None
    stray: Stray | None = None
