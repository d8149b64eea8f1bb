"""Scores that are hard to select from. Saved cases depend on these bits: rename a changed probe.

Most are made as *ranks*: integers that count a dtype's values in order, with -1 for -0.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from oracle.core.formats import bits, torch_dtype
from oracle.core.stream import Stream
from oracle.ops.selection.spans import SpansCase


def ranks_of(values: Tensor) -> Tensor:
    word = bits(values).long()
    return torch.where(word < 0, word ^ torch.iinfo(bits(values).dtype).max, word)


def from_ranks(ranks: Tensor, dtype: torch.dtype) -> Tensor:
    """Ranks past either end give an infinity."""
    top, whole = _infinity(dtype), torch_dtype(f"int{8 * dtype.itemsize}")
    word = ranks.clamp(-top - 1, top).to(whole)
    return torch.where(word < 0, word ^ torch.iinfo(whole).max, word).view(dtype)


def _infinity(dtype: torch.dtype) -> int:
    return int(bits(torch.tensor(math.inf, dtype=dtype)))


def _one_of(random: Stream, rows: int, *options: float) -> Tensor:
    return torch.tensor(options, dtype=torch.float64)[random.integers(len(options), rows, 1)]


def _crowd(case: SpansCase, random: Stream, least: Tensor, count: Tensor) -> dict[str, Tensor]:
    """Most scores are among the `count` ranks from `least`, and as a rule the k-th largest is.

    The others lie above or below those, either next to them or anywhere.
    """
    rows, columns, dtype = case.sizes["rows"], case.sizes["columns"], torch_dtype(case.dtype)
    lengths, top = case.lengths[:, None].double().clamp(min=1), _infinity(dtype)
    above = _one_of(random, rows, 0, 0.1, 0.5, 0.9) * (case.sizes["k"] / lengths).clamp(max=1)
    below = _one_of(random, rows, 0, 0, 0.4, 0.9) * (1 - case.sizes["k"] / lengths).clamp(min=0)
    reach = _one_of(random, rows, 2, 2**12, 2 * top, 2 * top).long()
    lot, offset = random.uniform(rows, columns), random.integers(2**32, rows, columns)
    higher = least + count + offset % reach.minimum(top - least - count).clamp(min=1)
    lower = least - 1 - offset % reach.minimum(top + least).clamp(min=1)
    ranks = torch.where(lot >= 1 - below, lower, least + offset % count)
    return {"scores": from_ranks(torch.where(lot < above, higher, ranks), dtype)}


def _somewhere(case: SpansCase, random: Stream) -> Tensor:
    """A rank for each row: mostly that of an ordinary value."""
    rows, dtype = case.sizes["rows"], torch_dtype(case.dtype)
    ordinary = ranks_of((8 * random.normal(rows, 1)).to(dtype))
    anywhere = random.integers(2 * _infinity(dtype), rows, 1) - _infinity(dtype)
    return torch.where(random.integers(4, rows, 1) > 0, ordinary, anywhere)


def _powers(case: SpansCase, random: Stream) -> Tensor:
    """For each row a power of two, up to the count of a dtype's values that share an exponent."""
    fraction = -math.frexp(torch.finfo(torch_dtype(case.dtype)).eps)[1] + 1
    return 2 << random.integers(fraction, case.sizes["rows"], 1)


def crowded(case: SpansCase, random: Stream) -> dict[str, Tensor]:
    """Scores that share their leading bits, and so overflow one bin of a radix select."""
    count = _powers(case, random)
    return _crowd(case, random, _somewhere(case, random) // count * count, count)


def tied(case: SpansCase, random: Stream) -> dict[str, Tensor]:
    """More scores equal the last one taken than there is room for."""
    return _crowd(case, random, _somewhere(case, random), torch.tensor(1))


def signed_zeros(case: SpansCase, random: Stream) -> dict[str, Tensor]:
    return _crowd(case, random, torch.tensor(-1), torch.tensor(2))


def subnormal(case: SpansCase, random: Stream) -> dict[str, Tensor]:
    count = _powers(case, random)
    return _crowd(case, random, -count, 2 * count)


def infinite(case: SpansCase, random: Stream) -> dict[str, Tensor]:
    """An infinity must be taken, or the finite value next to it. Kernels mask with those."""
    rows, top = case.sizes["rows"], _infinity(torch_dtype(case.dtype))
    least = _one_of(random, rows, -top - 1, -top - 1, -top - 1, -top, top - 1, top).long()
    return _crowd(case, random, least, _one_of(random, rows, 1, 1, 2).long())


def any_value(case: SpansCase, rows: int, columns: int, random: Stream) -> dict[str, Tensor]:
    top = _infinity(dtype := torch_dtype(case.dtype))
    return {"scores": from_ranks(random.integers(2 * top + 2, rows, columns) - top - 1, dtype)}


def clustered(case: SpansCase, rows: int, columns: int, random: Stream) -> dict[str, Tensor]:
    """The largest scores lie side by side, so one chunk of a split row holds them all."""
    k, room = case.sizes["k"], (case.lengths - case.sizes["k"]).clamp(min=0)[:, None]
    first = (room * (3 * random.uniform(rows, 1).double() - 1).clamp(0, 1)).long()
    index = torch.arange(columns) - case.row_starts[:, None] - first
    return {"scores": random.normal(rows, columns) + 16 * ((index >= 0) & (index < k))}


def tile_edges(case: SpansCase, rows: int, columns: int, random: Stream) -> dict[str, Tensor]:
    """The largest scores begin or end tiles of every size, so few threads hold them all."""
    origin = case.row_starts[:, None] * random.integers(2, rows, 1)
    index = torch.arange(columns) - origin + random.integers(2, rows, 1) + 2**21
    return {"scores": (index & -index) * (1 + random.uniform(rows, columns) / 2)}


PROBES = (crowded, tied, signed_zeros, subnormal, infinite, any_value, clustered, tile_edges)
