"""Which pages hold which tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oracle.core.paged.case import PagedCase
from oracle.core.stream import Stream


@dataclass(frozen=True)
class Placement:
    """A page table, int64 [sequences, width]. All of its pages lie in the `touched` ranges."""

    table: Tensor
    page_size: int
    num_pages: int
    touched: Sequence[slice] = (slice(None),)

    def slots(self, starts: Sequence[int], stops: Sequence[int]) -> Tensor:
        """The slots of positions [start, stop) of each sequence, end to end."""
        sequence, position = positions(starts, stops)
        page = self.table[sequence, position // self.page_size]
        return page * self.page_size + position % self.page_size


def positions(starts: Sequence[int], stops: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The sequence and the position of each token in these ranges, end to end."""
    counts = np.subtract(stops, starts)  # on short vectors, NumPy is several times as fast
    sequence = np.arange(len(counts)).repeat(counts)
    position = np.arange(len(sequence)) + (stops - counts.cumsum())[sequence]
    return torch.from_numpy(sequence), torch.from_numpy(position)


def shared_prefix(case: PagedCase) -> tuple[int, list[int]]:
    """The sequence that owns the common prefix, and how many of its pages each other one reads."""
    cached = [max(past, 0) // case.page_size for past in case.past_lens]
    owner = cached.index(max(cached))
    return owner, [min(n, case.shared_pages) * (s != owner) for s, n in enumerate(cached)]


def place(case: PagedCase) -> Placement:
    """Deal pages to the sequences. The table's padding mostly names a page that holds no token."""
    stream = Stream("pages", case.page_seed or 0)
    shuffled = case.page_seed is not None
    owner, shared = shared_prefix(case)
    counts = [case.pages(seq_len) for seq_len in case.seq_lens]
    sequence, column = positions(shared, counts)
    total = len(sequence) + 1 + len(sequence) // 2 % 3
    order = stream.permutation(total) if shuffled else torch.arange(total)

    first = case.first_page
    pages, touched = first + order, [slice(None)]
    if first > 2 * total:  # leave some pages just below the threshold, and some at the start
        pages = torch.where(order % 8 == 3, first - 1 - order // 8, pages)
        pages = torch.where(order % 8 == 7, order // 8, pages)
    if first > 2 * total and case.sparse_pool:
        touched = [slice(0, total // 8 + 2), slice(first - total // 8 - 2, None)]

    width = max(max(counts) + case.spare_columns, 1)
    padding = 0 if shuffled and int(stream.integers(4, 1)) == 0 else int(pages[-1])
    table = torch.full((len(counts), width), padding)
    table[sequence, column] = pages[: len(sequence)]
    sequence, column = positions([0] * len(shared), shared)
    table[sequence, column] = table[owner, column]
    return Placement(table, case.page_size, first + total, touched)
