"""A batch's block table and lengths, and the same facts in the forms that other engines use."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import at_least, has_shape, not_negative
from oracle.reference.indices import running_sum

if TYPE_CHECKING:
    from jaxtyping import Int, Int32, Int64
    from torch import Tensor


class CsrTable(NamedTuple):
    """A block table without padding: sequence s owns indices[indptr[s]:indptr[s + 1]]."""

    indptr: Int32[Tensor, " seqs+1"]
    indices: Int32[Tensor, " pages"]


def slots_of(
    pages: Int[Tensor, " width"], start: int, stop: int, page_size: int
) -> Int64[Tensor, " tokens"]:
    """slot(j) = pages[j // page_size] page_size + j % page_size, for start <= j < stop."""
    if not 0 <= start <= stop <= len(pages) * page_size:
        raise ValueError(
            f"seq_lens must cover the new tokens and fit the {len(pages)} pages of a block_table "
            f"row, {page_size} tokens each; got positions {start} to {stop}"
        )
    position = torch.arange(start, stop, device=pages.device)
    page = pages[position // page_size].long()
    not_negative(block_table=page)
    return page * page_size + position % page_size


def query_rows(query_start: Int[Tensor, " seqs+1"] | None, seqs: int, tokens: int) -> list[slice]:
    """The rows of q that each sequence owns: one each, without `query_start`."""
    has_shape((seqs + 1,), query_start=query_start)
    starts = list(range(seqs + 1)) if query_start is None else query_start.tolist()
    if any(a > b for a, b in pairwise([0, *starts, tokens])):
        raise ValueError(f"query_start must rise within the {tokens} rows of q; got {starts}")
    return [slice(a, b) for a, b in pairwise(starts)]


def new_token_slots(
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None,
    *,
    page_size: int,
    tokens: int,
) -> Int64[Tensor, " tokens"]:
    """The slot of each row of q: a sequence's queries are its last tokens. Padding rows get -1."""
    has_shape((len(seq_lens), None), block_table=block_table)
    slots = torch.full((tokens,), -1, device=block_table.device)
    for s, rows in enumerate(query_rows(query_start, len(seq_lens), tokens)):
        stop = int(seq_lens[s])
        slots[rows] = slots_of(block_table[s], stop - len(slots[rows]), stop, page_size)
    return slots


def to_csr_table(
    block_table: Int[Tensor, "seqs width"], seq_lens: Int[Tensor, " seqs"], page_size: int
) -> CsrTable:
    """The first ceil(seq_lens[s] / page_size) entries of each row, end to end."""
    at_least(1, page_size=page_size)
    has_shape((len(seq_lens), None), block_table=block_table)
    not_negative(seq_lens=seq_lens)
    width = block_table.shape[1]
    if (seq_lens > width * page_size).any():
        raise ValueError(f"seq_lens must fit {width} pages of {page_size}; got {seq_lens.max()}")
    owned = page_size * torch.arange(width, device=seq_lens.device) < seq_lens[:, None]
    return CsrTable(running_sum(owned.sum(1)), block_table[owned].int())


def from_csr_table(
    indptr: Int[Tensor, " seqs+1"], indices: Int[Tensor, " pages"]
) -> Int[Tensor, "seqs width"]:
    """The narrowest block table that holds these pages, padded with page 0."""
    counts = indptr.diff()
    if indptr[0] != 0 or indptr[-1] != len(indices) or (counts < 0).any():
        raise ValueError(f"indptr must rise from 0 to {len(indices)}; got {indptr.tolist()}")
    owned = torch.arange(max(counts.tolist(), default=0), device=indptr.device) < counts[:, None]
    return indices.new_zeros(owned.shape).masked_scatter(owned, indices)
