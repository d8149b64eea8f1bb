"""Context parallelism: which tokens each rank holds, and how they come back together."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import torch

from oracle.reference._checks import at_least, between, not_negative
from oracle.reference.indices import running_sum
from oracle.reference.page_maths import ceil_div

if TYPE_CHECKING:
    from jaxtyping import Int, Int32, Int64
    from torch import Tensor

CpMode: TypeAlias = Literal["round_robin", "zigzag"]


class Zigzag(NamedTuple):
    """One rank's view of a sequence cut into 2 x ranks blocks. Lengths leave out any prefix."""

    block_lens: list[int]
    blocks: tuple[int, int]  # the two that this rank holds
    query_lens: tuple[int, int]  # their lengths
    key_lens: tuple[int, int]  # the keys that the last query of each sees
    shard_lens: list[int]  # of every rank
    padded_shard_len: int
    gathered_lens: list[int]  # block lengths, in the order in which an all-gather delivers them
    gathered_place: list[int]  # where block i is in that order


def cp_rows(
    tokens: int,
    rank: int,
    ranks: int,
    *,
    mode: CpMode = "round_robin",
    device: torch.device | None = None,
) -> Int64[Tensor, " shard"]:
    """The tokens that a rank holds, in rising order.

    Round robin deals rank, rank + ranks, ... across the whole batch. Zigzag cuts 2 x ranks blocks
    and gives block `rank` and its mirror, so that causal attention costs every rank the same.
    """
    _check_rank(tokens, rank, ranks)
    rows = torch.arange(tokens, device=device)
    if mode == "round_robin":
        return rows[rank::ranks]
    if mode == "zigzag":
        blocks = rows.tensor_split(2 * ranks)
        return torch.cat([blocks[rank], blocks[-1 - rank]])
    raise ValueError(f"mode must be round_robin or zigzag; got {mode!r}")


def cp_split(
    x: Tensor | Sequence[float],
    rank: int,
    ranks: int,
    *,
    mode: CpMode = "round_robin",
    axis: int = 0,
    even: bool = False,
) -> Tensor:
    """x[cp_rows] along the tokens' `axis`, always as a copy. Positions keep their tokens last.

    Shards differ in length by at most 1. With `even`, tokens that make them differ are refused.
    """
    x = x if isinstance(x, torch.Tensor) else torch.tensor(x)
    rows = cp_rows(x.shape[axis], rank, ranks, mode=mode, device=x.device)
    if even and x.shape[axis] % ranks:
        raise ValueError(f"x must hold a multiple of {ranks} tokens; got {x.shape[axis]}")
    return x.index_select(axis, rows)


def cp_gather(
    shards: Sequence[Tensor], *, mode: CpMode = "round_robin", even: bool = False
) -> Tensor:
    """whole[cp_rows(rank)] = shards[rank]: the inverse of `cp_split`, from unpadded shards."""
    ranks, lens = len(shards), [len(shard) for shard in shards]
    at_least(1, shards=ranks)
    joined = torch.cat(list(shards))
    rows = [cp_rows(len(joined), r, ranks, mode=mode, device=joined.device) for r in range(ranks)]
    if lens != (expected := [len(each) for each in rows]):
        raise ValueError(f"shards must have the lengths {expected} in {mode}; got {lens}")
    if even and len(joined) % ranks:
        raise ValueError(f"shards must be equally long; got {lens}")
    return joined[torch.cat(rows).argsort()]


def cp_query_lens(
    query_lens: Int[Tensor, " seqs"], rank: int, ranks: int
) -> tuple[Int[Tensor, " held"], Int32[Tensor, " held"]]:
    """f(b) - f(a) for the sequence on rows a:b, where f(n) = ceil((n - rank) / ranks).

    These are the queries that round robin deals to a rank. Sequences that give it none are left
    out, and the second tensor holds the indices of the others.
    """
    _check_rank(len(query_lens), rank, ranks)
    not_negative(query_lens=query_lens)
    counts = ((running_sum(query_lens).long() + ranks - 1 - rank) // ranks).diff()
    (held,) = torch.where(counts)
    return counts[held].to(query_lens.dtype), held.int()


def cp_zigzag(tokens: int, rank: int, ranks: int) -> Zigzag:
    """Block i has tokens // (2 ranks) tokens, and one more if i < tokens % (2 ranks)."""
    _check_rank(tokens, rank, ranks)
    size, longer = divmod(tokens, 2 * ranks)
    lens = [size + (i < longer) for i in range(2 * ranks)]
    ends = list(accumulate(lens))
    held = [(r, 2 * ranks - 1 - r) for r in range(ranks)]
    gathered = [block for pair in held for block in pair]
    first, second = held[rank]
    return Zigzag(
        block_lens=lens,
        blocks=(first, second),
        query_lens=(lens[first], lens[second]),
        key_lens=(ends[first], ends[second]),
        shard_lens=[lens[a] + lens[b] for a, b in held],
        padded_shard_len=ceil_div(tokens, ranks),
        gathered_lens=[lens[block] for block in gathered],
        gathered_place=[gathered.index(block) for block in range(2 * ranks)],
    )


def cp_chunk_overlaps(
    chunk_lens: Sequence[int], seq_lens: Sequence[int]
) -> list[list[tuple[int, int, int]]]:
    """For each chunk, (sequence, start, stop) of every sequence that shares a token with it.

    Chunks lie end to end from 0, and so do sequences. Start and stop count within the sequence.
    """
    at_least(0, chunk_lens=min(chunk_lens, default=0), seq_lens=min(seq_lens, default=0))
    seqs = list(pairwise(accumulate(seq_lens, initial=0)))
    return [
        [
            (s, max(start, first) - first, min(stop, end) - first)
            for s, (first, end) in enumerate(seqs)
            if max(start, first) < min(stop, end)
        ]
        for start, stop in pairwise(accumulate(chunk_lens, initial=0))
    ]


def _check_rank(tokens: int, rank: int, ranks: int) -> None:
    at_least(0, tokens=tokens)
    at_least(1, ranks=ranks)
    between(0, ranks - 1, rank=rank)
