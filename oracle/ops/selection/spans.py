"""The rows of a `top_k` case: where their candidates lie, and how that is drawn."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import Self

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.sizes import EDGES, Size, chance, edgy, utmost
from oracle.spec.case import DefinedCase
from oracle.spec.drawing import ELEMENTS
from oracle.spec.shrinking import Batch

MOST_LENGTH = 2**20
MOST_ROWS = 4100
_MOST_SCORES = 2**22


@dataclass(frozen=True, kw_only=True)
class SpansCase(DefinedCase):
    """Each row has a (length, start), as far as its columns go. By default it has them all."""

    spans: tuple[tuple[int, int], ...] = ()

    @property
    def batch(self) -> list[tuple[int, int]]:
        """With more rows than spans, the spans repeat."""
        columns, shifted = self.sizes["columns"], "row_starts" in self.given
        spans = [(n, min(start, columns) * shifted) for n, start in self.spans or [(columns, 0)]]
        spans = [(min(length, columns - start), start) for length, start in spans]
        return [spans[row % len(spans)] for row in range(self.sizes["rows"])]

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([length for length, _ in self.batch], dtype=torch.long)

    @property
    def row_starts(self) -> Tensor:
        return torch.tensor([start for _, start in self.batch], dtype=torch.long)

    @property
    def spare(self) -> int:
        """The columns past every row's end."""
        return self.sizes["columns"] - max(map(sum, self.batch), default=0)

    def with_batch(self, batch: Batch, spare: int) -> Self:
        columns = max(max(map(sum, batch), default=0) + spare, 1)
        return self.having(rows=len(batch), columns=columns).but(spans=tuple(batch))

    def validate(self) -> None:
        super().validate()
        require(all(min(span) >= 0 for span in self.spans), "spans must not be negative")


def draw_batch(rng: Random, k: int, size: Size, shifted: bool) -> Batch:
    """One row has the longest length. The others are alike, causal, near k, or anything."""
    scores = 128 * size.work if size.interpreted else min(size.work // 32, _MOST_SCORES)
    longest = _longest(rng, k, scores, size)
    most = size.work // 24 if size.interpreted else min(size.tokens, MOST_ROWS)
    if size.extreme in ("rows", ELEMENTS):
        more = 4 if size.extreme == "rows" else 1
        rows = utmost(rng, min(most, min(more * scores, 2 * _MOST_SCORES) // (longest + k)) or 1)
    else:
        rows = edgy(rng, min(most, 40, max(scores // (longest + k), 2 * (longest <= 2**18))))
    kinds = [longest, *(_other(rng, k, longest) for _ in range(rng.choice((0, 1, 3, 12))))]
    lengths = rng.choices(kinds + [0] * chance(rng, 0.2), k=rows)
    lengths[rng.randrange(rows)] = longest
    if chance(rng, 0.15):
        lengths = [max(longest - row, 1) for row in reversed(range(rows))]
    if not size.extreme and longest < 4 * k + 300 and chance(rng, 0.15):
        lengths += rng.sample([max(k - 1, 1), k, k + 1], 3)
    rows = len(lengths)
    room = max(scores // rows - longest, 40)
    if size.extreme == "columns" and rows == 1 and longest < MOST_LENGTH:
        room = max(room, longest)
    return list(zip(lengths, _starts(rng, lengths, room) if shifted else [0] * rows, strict=True))


def _longest(rng: Random, k: int, scores: int, size: Size) -> int:
    """Lengths go by k and not by the allowance's tokens, since up to k there is no choice."""
    if size.edge is not None:
        return max(k + (-1, 0, 1, 2)[size.edge % 4] * EDGES[size.edge // 4 * 4], 1)
    if size.extreme == "columns":
        most = MOST_LENGTH if scores > 2**18 and chance(rng, 0.35) else min(scores, MOST_LENGTH)
        power = 1 << most.bit_length() - 1
        return rng.choice((most, power // 2 + 1, utmost(rng, most), utmost(rng, most)))
    if size.extreme == "rows" or chance(rng, 0.25):
        return k + edgy(rng, rng.choice((2, 40, min(k, size.tokens))))
    if chance(rng, 0.15):
        return rng.choice((k, edgy(rng, k)))
    return edgy(rng, max(rng.choice((size.tokens, scores // 8, scores // 2)), 2 * k + 1), k + 1)


def _other(rng: Random, k: int, longest: int) -> int:
    near = rng.choice((1, k - 1, k, k + 1, edgy(rng, k)))
    return max(min(near, longest), 1) if chance(rng, 0.4) else edgy(rng, longest)


def _starts(rng: Random, lengths: list[int], room: int) -> list[int]:
    """End to end as in a prefill, or anywhere."""
    if sum(lengths[:-1]) <= room and len(lengths) > 1 and chance(rng, 0.3):
        return list(accumulate(lengths[:-1], initial=0))
    most = min(rng.choice((3, 40, max(lengths), room)), room)
    kinds = [edgy(rng, most) for _ in range(8)]
    return rng.choices([*kinds, 0], k=len(lengths))
