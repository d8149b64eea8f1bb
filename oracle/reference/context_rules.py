"""When SGLang uses context parallelism, and how far it pads a batch for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import at_least, between
from oracle.reference.context import CpMode
from oracle.reference.page_maths import ceil_div, round_up

if TYPE_CHECKING:
    from jaxtyping import Int
    from torch import Tensor


class CpBatch(NamedTuple):
    """What SGLang reads from its global settings and from the batch in hand."""

    ranks: int
    mode: CpMode | None  # None when context parallelism is off
    forward_mode: str = "EXTEND"
    query_lens: Sequence[int] = ()


def cp_active(batch: CpBatch, *, has_metadata: bool = True) -> bool:
    """Context parallelism is on, the batch extends (EXTEND or MIXED), and it has its metadata."""
    at_least(1, ranks=batch.ranks)
    if batch.mode not in ("round_robin", "zigzag", None):
        raise ValueError(f"mode must be round_robin, zigzag or None; got {batch.mode!r}")
    return batch.mode is not None and batch.forward_mode in ("EXTEND", "MIXED") and has_metadata


def cp_can_round_robin(batch: CpBatch) -> bool:
    """`cp_active` in round robin, with several ranks and at least one new token."""
    dealt = cp_active(batch) and batch.mode == "round_robin"
    return dealt and batch.ranks > 1 and sum(batch.query_lens) > 0


def cp_can_split(batch: CpBatch, tokens: int, *, sparse_model: bool) -> bool:
    """`cp_active` on several ranks, for a top-k sparse model, with a token for every block."""
    blocks = batch.ranks if batch.mode == "round_robin" else 2 * batch.ranks
    return cp_active(batch) and sparse_model and batch.ranks > 1 and tokens >= blocks


def cp_padded_tokens(
    batch: CpBatch, dp_tokens: Sequence[int], dp_rank: int, *, any_extends: bool
) -> int:
    """The rows that a data-parallel rank works on, given the tokens of each such rank.

    Every count is rounded up to a multiple of `batch.ranks`. If no rank extends and the mean is
    more than half the largest, all take the largest. Round robin then divides by `batch.ranks`.
    """
    dealt = cp_can_round_robin(batch)
    if not dp_tokens or min(dp_tokens) < 0:
        raise ValueError(f"dp_tokens must hold a count of 0 or more for each rank; got {dp_tokens}")
    counts = [round_up(count, batch.ranks) for count in dp_tokens]
    if len(counts) == 1 or (not any_extends and 2 * sum(counts) > max(counts) * len(counts)):
        tokens = max(counts)
    else:
        between(0, len(counts) - 1, dp_rank=dp_rank)
        tokens = counts[dp_rank]
    return tokens // batch.ranks if dealt else tokens


def cp_pad_lens(
    lens: Int[Tensor, "tokens ..."],
    batch: CpBatch,
    dp_tokens: Sequence[int] | None,
    dp_rank: int,
    *,
    any_extends: bool,
) -> Int[Tensor, "padded ..."]:
    """`lens` with zeros appended, up to `cp_padded_tokens` rows. It is never cut short.

    Without `dp_tokens` only round robin pads, to the longest shard of the batch's own tokens.
    """
    if dp_tokens is not None:
        rows = cp_padded_tokens(batch, dp_tokens, dp_rank, any_extends=any_extends)
    elif cp_can_round_robin(batch):
        rows = ceil_div(sum(batch.query_lens), batch.ranks)
    else:
        rows = len(lens)
    return torch.cat([lens, lens.new_zeros((max(rows - len(lens), 0), *lens.shape[1:]))])
