"""Index helpers: running sums, permutations, vision grids and top-k selections."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, below, distinct, has_shape, not_negative

if TYPE_CHECKING:
    from jaxtyping import Int, Int32, Int64
    from torch import Tensor


def running_sum(lens: Int[Tensor, " n"]) -> Int32[Tensor, " n+1"]:
    """0, lens[0], lens[0] + lens[1], ... in int32: where each of n segments begins, and the end."""
    has_shape((None,), lens=lens)
    not_negative(lens=lens)
    if (total := sum(lens.tolist())) >= 2**31:
        raise ValueError(f"lens must sum to less than 2^31, to fit int32; got {total}")
    return torch.cat([lens.new_zeros(1), lens]).cumsum(0).int()


def inverse_permutation(permutation: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
    """inverse[permutation[i]] = i, in the same dtype."""
    has_shape((None,), permutation=permutation)
    below(len(permutation), permutation=permutation)
    distinct(permutation=permutation)
    return permutation.argsort().to(permutation.dtype)


def vision_cu_seqlens(grid: Int[Tensor, "images 3"]) -> Int32[Tensor, " frames+1"]:
    """The running sum of frame sizes, where a row (t, h, w) is t frames of h x w patches."""
    has_shape((None, 3), grid=grid)
    not_negative(grid=grid)
    if (patches := sum(t * h * w for t, h, w in grid.tolist())) >= 2**31:
        raise ValueError(f"grid must hold fewer than 2^31 patches, to fit int32; got {patches}")
    frames, height, width = grid.long().T
    return running_sum((height * width).repeat_interleave(frames))


def vision_position_ids(height: int, width: int, merge_size: int) -> Int64[Tensor, "patches 2"]:
    """(row, column) of each patch, by square tiles of merge_size: row-major within and between."""
    at_least(0, height=height, width=width)
    at_least(1, merge_size=merge_size)
    if height % merge_size or width % merge_size:
        raise ValueError(f"merge_size must divide {height} and {width}; got {merge_size}")
    cells = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    tiles = cells.reshape(height // merge_size, merge_size, width // merge_size, merge_size, 2)
    return tiles.transpose(1, 2).flatten(0, 3)


def topk_slots(
    slot_table: Int[Tensor, "tokens width"], topk_indices: Int[Tensor, "tokens k"]
) -> Int[Tensor, "tokens k"]:
    """slot_table[t, topk_indices[t, i]], or -1 for a negative index. The table's page size is 1."""
    has_shape((None, None), slot_table=slot_table)
    has_shape((len(slot_table), None), topk_indices=topk_indices)
    token, column = torch.where(topk_indices >= 0)
    below(slot_table.shape[1], topk_indices=topk_indices[token, column])
    slots = slot_table.new_full(topk_indices.shape, -1)
    slots[token, column] = slot_table[token, topk_indices[token, column]]
    return slots


def topk_lens(lens: Int[Tensor, " tokens"], k: int) -> Int[Tensor, " tokens"]:
    """min(lens, k): the keys that each query attends, of the position + 1 that it could."""
    at_least(0, k=k)
    not_negative(lens=lens)
    return lens.clamp(max=k)
