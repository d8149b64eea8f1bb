"""Tensors in the forms that engines' launchers take."""

import torch
from torch import Tensor

__all__ = ["token_rows", "token_slots"]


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
