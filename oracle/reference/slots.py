"""Slot tables: where the tokens of a batch lie in a paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, below, has_shape, not_negative

if TYPE_CHECKING:
    from jaxtyping import Int, Int64
    from torch import Tensor


def slot_mapping(
    block_table: Int[Tensor, "seqs width"],
    query_start: Int[Tensor, " seqs+1"],
    positions: Int[Tensor, " rows"],
    page_size: int,
) -> Int64[Tensor, " rows"]:
    """slot(s, p) = block_table[s, p // page_size] page_size + p % page_size, for each token of s.

    Rows past query_start[-1] are stale: they get -1, and their positions are not read.
    """
    at_least(1, page_size=page_size)
    has_shape((None,), positions=positions)
    seq = _owners(block_table, query_start=query_start)
    if len(seq) > len(positions):
        raise ValueError(f"query_start must end within {len(positions)} positions; got {len(seq)}")
    position = positions[: len(seq)].long()
    below(block_table.shape[1] * page_size, positions=position)
    page = block_table[seq, position // page_size].long()
    not_negative(block_table=page)
    stale = position.new_full((len(positions) - len(seq),), -1)
    return torch.cat([page * page_size + position % page_size, stale])


def key_slots(
    block_table: Int[Tensor, "seqs width"],
    kv_indptr: Int[Tensor, " seqs+1"],
    page_size: int,
    first_key: Int[Tensor, " seqs"] | None = None,
) -> Int64[Tensor, " keys"]:
    """Entry kv_indptr[s] + i is slot(s, first_key[s] + i). Without `first_key`, keys start at 0."""
    has_shape((len(block_table),), first_key=first_key)
    seq = _owners(block_table, kv_indptr=kv_indptr)
    position = torch.arange(len(seq), device=seq.device) - kv_indptr[seq]
    if first_key is not None:
        not_negative(first_key=first_key)
        position = position + first_key[seq]
    if (position >= (room := block_table.shape[1] * page_size)).any():
        raise ValueError(f"kv_indptr must count keys within the {room} that a block_table row has")
    return slot_mapping(block_table, kv_indptr, position, page_size)


def _owners(block_table: Tensor, **offsets: Tensor) -> Int64[Tensor, " tokens"]:
    """The sequence of each token."""
    ((name, starts),) = offsets.items()
    has_shape((None, None), block_table=block_table)
    has_shape((len(block_table) + 1,), **offsets)
    counts = (starts[1:] - starts[:-1]).long()
    if starts[0] != 0 or (counts < 0).any():
        raise ValueError(f"{name} must start at 0 and never fall; got {starts.tolist()!s:.60}")
    return torch.repeat_interleave(counts)
