"""The recipe of one rotation, and the tensors that it builds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import Case, require_range
from oracle.core.memory import Memory
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.rowwise.case import HeadsCase

MAX_POSITION = 2**24
MAX_TABLE_ELEMENTS = 2**30
ORDERS = ("rising", "from_zero", "same", "runs", "jumbled", "random")
_FULL_TABLE = 2**15  # elements; a larger table is zero but for the rows in use


@dataclass(frozen=True, kw_only=True)
class Rotary(Case):
    """The first `rotary_factor` of each head turns. Positions lie in [0, max_position]."""

    head_size: int
    rotary_factor: float = 1.0
    interleaved: bool = False
    max_position: int = 1
    order: str = "rising"
    spare_rows: int = 0  # of the table
    slow: bool = False  # later pairs turn by ever smaller angles, as in a model's table

    @property
    def rotary_size(self) -> int:
        return max(int(self.head_size * self.rotary_factor) // 2 * 2, 2)

    @property
    def last_position(self) -> int:
        """The greatest position that some token is sure to have."""
        return 0 if self.order == "from_zero" else self.max_position

    def validate(self) -> None:
        super().validate()
        choose("order of positions", self.order, ORDERS)
        require_range("head_size", self.head_size, 2, MAX_POSITION)
        require_range("rotary_factor", self.rotary_factor, 0, 1)
        for name in ("max_position", "spare_rows"):
            require_range(name, getattr(self, name), 0, MAX_POSITION)
        elements = (self.max_position + 1 + self.spare_rows) * self.rotary_size
        require_range("the size of cos_sin", elements, 0, MAX_TABLE_ELEMENTS)


@dataclass(frozen=True, kw_only=True)
class RopeCase(Rotary, HeadsCase):
    pass


@dataclass(frozen=True)
class Table:
    """`cos_sin` has `length` rows. Those at the sorted positions `known` are `rows`."""

    length: int
    known: Tensor
    rows: Tensor

    def at(self, positions: Tensor) -> Tensor:
        nearest = torch.searchsorted(self.known, positions).clamp(max=len(self.known) - 1)
        return self.rows[nearest].masked_fill(self.known[nearest, None] != positions[:, None], 0)

    def put(self, memory: Memory) -> None:
        shape, sparse = (self.length, self.rows.shape[1]), len(self.known) < self.length
        cos_sin = memory.empty("cos_sin", shape, self.rows.dtype, sparse=sparse)
        cos_sin[self.known.to(cos_sin.device)] = self.rows.to(cos_sin.device)


@dataclass(frozen=True)
class Rotation:
    case: Rotary
    q: Tensor
    k: Tensor
    positions: Tensor
    table: Table


def build(case: RopeCase) -> Rotation:
    q, k = case.values("q", case.q_heads), case.values("k", case.kv_heads)
    positions = draw_positions(case, case.tokens)
    return Rotation(case, q, k, positions, draw_table(case, positions))


def draw_positions(case: Rotary, tokens: int) -> Tensor:
    """A prefill's last or first chunk, one decode step of many requests, or a mixed batch."""
    stream, steps, stop = (
        Stream(case.seed, "positions"),
        torch.arange(tokens),
        case.max_position + 1,
    )
    positions = steps - tokens
    if case.order == "from_zero":
        positions = steps
    elif case.order == "same":
        positions = steps * 0 - 1
    elif case.order == "jumbled":  # the ends are those of a run, and the rest is not
        positions[1:-1] = positions[1:-1][stream.permutation(max(tokens - 2, 0))]
    elif case.order == "runs":
        jumps = stream.integers(stop, tokens) * (stream.integers(8, tokens) == 0)
        positions += jumps.cumsum(0) - jumps.sum()
    elif case.order == "random":
        positions = stream.integers(stop, tokens) * (stream.integers(16, tokens) > 0)
        positions[tokens // 2 :][:1] = -1
    return positions % stop


def draw_table(case: Rotary, positions: Tensor) -> Table:
    """Angles at random, so that no other row or pair is nearly right. Position 0 does not turn.

    With t = tan(angle / 2), the cosine and the sine are exactly rounded quotients.
    """
    stream, pairs = Stream(case.seed, "table"), case.rotary_size // 2
    length = max([case.max_position, *positions.sort().values[-1:].tolist()]) + 1 + case.spare_rows
    known = torch.arange(length) if 2 * pairs * length <= _FULL_TABLE else positions.unique()
    t = 2 * stream.uniform(len(known), pairs).double() - 1
    signs = stream.signs(len(known), 1, pairs).double()
    if case.slow:
        t /= 1 << (torch.arange(pairs) * 20 // pairs)
        signs[..., 1:] = 1
    t[known == 0], signs[known == 0] = 0, 1
    rows = torch.stack([1 - t * t, 2 * t], 1) * signs / (1 + t * t)[:, None]
    return Table(length, known, rows.flatten(1).float())
