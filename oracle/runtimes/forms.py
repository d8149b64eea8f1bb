"""Tensors in the forms that engines' launchers take."""

import torch
from torch import Tensor

__all__ = ["first_states", "one_each", "packed", "store_states", "token_rows", "token_slots"]


def token_rows(x: Tensor) -> Tensor:
    """[tokens, heads, head] as [tokens, heads * head]. Never a copy, which would hide strides."""
    return x.view(len(x), x.shape[1] * x.shape[2])


def token_slots(
    block_table: Tensor, page_size: int, stops: Tensor, starts: Tensor | int = 0
) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens from `starts` to `stops`, as int32 offsets into int64 slots."""
    counts = stops - starts
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    sequence = torch.repeat_interleave(counts)
    position = torch.arange(len(sequence), device=stops.device) + (stops - offsets[1:])[sequence]
    page = block_table[sequence, position // page_size].long()
    return offsets, page * page_size + position % page_size


def packed(*parts: Tensor) -> Tensor:
    """Each token's heads of all the parts in one row, as a fused projection gives them."""
    return torch.cat([each.flatten(1) for each in parts], 1)


def one_each(rows: Tensor) -> Tensor:
    """The offsets of a batch in which each row is a sequence."""
    return torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)


def first_states(state: Tensor, state_slots: Tensor, has_state: Tensor) -> Tensor:
    """Each sequence's state or zeros, for a kernel that takes no pool."""
    return torch.where(has_state.view(-1, *[1] * (state.ndim - 1)), state[state_slots], 0)


def store_states(state: Tensor, state_slots: Tensor, query_start: Tensor, final: Tensor) -> None:
    """Put the last states of such a kernel into the pool, for the sequences that have tokens.

    The others get their own state back. Leaving them out would make the host wait, in a timing too.
    """
    live = (query_start.diff() > 0).view(-1, *[1] * (state.ndim - 1))
    state[state_slots] = torch.where(live, final.to(state.dtype), state[state_slots])
