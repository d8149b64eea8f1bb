"""Context parallelism: deal a batch's tokens to ranks, and put them back in order."""

from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import DTYPES, PROMISES, require_shapes, unspecialised_jit
from oracle.targets.triton.pages import copy_items

Deal = Callable[[Tensor, int, int], list[Tensor]]


@kernel("cp_split", dtypes=DTYPES, promises=PROMISES)
def cp_split(x: Tensor, rank: int, ranks: int, *, out: Tensor) -> None:
    """Fill `out` with the tokens rank, rank + ranks, and so on."""
    for share, part in paired(round_robin, x, out, rank, ranks):
        copy_items(share, part)


@kernel("cp_split", dtypes=DTYPES, promises=PROMISES, cp_mode="zigzag")
def cp_split_zigzag(x: Tensor, rank: int, ranks: int, *, out: Tensor) -> None:
    """Fill `out` with block `rank` of 2 x `ranks`, and its mirror."""
    for share, part in paired(zigzag, x, out, rank, ranks):
        copy_items(share, part)


@kernel("cp_gather", dtypes=DTYPES, promises=PROMISES)
def cp_gather(shards: Sequence[Tensor], *, out: Tensor) -> None:
    """Undo `cp_split`."""
    gather(round_robin, shards, out)


@kernel("cp_gather", dtypes=DTYPES, promises=PROMISES, cp_mode="zigzag")
def cp_gather_zigzag(shards: Sequence[Tensor], *, out: Tensor) -> None:
    """Undo `cp_split_zigzag`."""
    gather(zigzag, shards, out)


@kernel("cp_query_lens", promises=["deterministic"])
def cp_query_lens(query_lens: Tensor, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """This rank's count of tokens in each sequence that gives it any, and those sequences.

    The size of the result is read back from the device, so no CUDA graph can hold this.
    """
    require_rank(rank, ranks)
    require_shapes(query_lens=(query_lens, (-1,)))
    counts, indices = torch.empty_like(query_lens), torch.empty_like(query_lens)
    kept = query_lens.new_empty(1)
    count_tokens[(1,)](query_lens, len(query_lens), rank, ranks, counts, indices, kept, SEQS=1024)
    size = int(kept)
    return counts[:size], indices[:size]


def round_robin(whole: Tensor, rank: int, ranks: int) -> list[Tensor]:
    return [whole[rank::ranks]]


def zigzag(whole: Tensor, rank: int, ranks: int) -> list[Tensor]:
    blocks = whole.tensor_split(2 * ranks)
    return [blocks[rank], blocks[-1 - rank]]


def gather(deal: Deal, shards: Sequence[Tensor], out: Tensor) -> None:
    require_rank(0, len(shards))
    pairs = [paired(deal, out, shard, rank, len(shards)) for rank, shard in enumerate(shards)]
    for share, part in (pair for each in pairs for pair in each):
        copy_items(part, share)


def paired(
    deal: Deal, whole: Tensor, shard: Tensor, rank: int, ranks: int
) -> list[tuple[Tensor, Tensor]]:
    """The views of the whole that a rank holds, each with its place in the rank's shard."""
    require_rank(rank, ranks)
    shares = deal(whole, rank, ranks)
    sizes = [len(share) for share in shares]
    if shard.shape != (shape := (sum(sizes), *whole.shape[1:])):
        raise UsageError(f"rank {rank}'s shard must be {list(shape)}, not {list(shard.shape)}")
    return list(zip(shares, shard.split(sizes), strict=True))


def require_rank(rank: int, ranks: int) -> None:
    if not 0 <= rank < ranks:
        raise UsageError(f"there is no rank {rank} among {ranks}")


@unspecialised_jit
def count_tokens(
    query_lens: tl.tensor, seqs: tl.int32, rank: tl.int32, ranks: tl.int32,
    counts: tl.tensor, indices: tl.tensor, kept: tl.tensor, SEQS: tl.constexpr,
) -> None:  # fmt: skip
    """One program goes through the sequences. Of t tokens the rank holds (t + lead) // ranks."""
    lead, tokens, written = ranks - 1 - rank, 0, 0
    for first in range(0, seqs, SEQS):
        seq = first + tl.arange(0, SEQS)
        length = tl.load(query_lens + seq, seq < seqs, other=0).to(tl.int32)
        stop = tokens + tl.cumsum(length)
        count = (stop + lead) // ranks - (stop - length + lead) // ranks
        keep = (count > 0).to(tl.int32)
        place = written + tl.cumsum(keep) - 1
        tl.store(counts + place, count, count > 0)
        tl.store(indices + place, seq, count > 0)
        tokens, written = tokens + tl.sum(length), written + tl.sum(keep)
    tl.store(kept, written)
