"""The recipe of one rotation, and the tensors that it builds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, Case, require, require_range
from oracle.core.formats import torch_dtype
from oracle.core.memory import Memory
from oracle.core.stream import Stream
from oracle.declare import MAX_HEAD_SIZE, MAX_HEADS, choose
from oracle.ops.rope.images import among_images, in_proportion
from oracle.reference.rotary import SECTION_STYLES, mrope_angles, section_axes
from oracle.spec import probes
from oracle.spec.probes import within_half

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
        require_range("head_size", self.head_size, 2, 16 * MAX_HEAD_SIZE)
        require_range("rotary_factor", self.rotary_factor, 0, 1)
        for name in ("max_position", "spare_rows"):
            require_range(name, getattr(self, name), 0, MAX_POSITION)
        elements = (self.max_position + 1 + self.spare_rows) * self.rotary_size
        require_range("the size of cos_sin", elements, 0, MAX_TABLE_ELEMENTS)


@dataclass(frozen=True, kw_only=True)
class RopeCase(Rotary):
    """Each head comes from a probe of the norm, times a power of two from `exponents`."""

    tokens: int
    heads: tuple[int, int]
    probe: str = "normal"
    exponents: tuple[int, int] = (0, 0)
    sections: tuple[int, ...] | None = None  # with them, images lie among the text
    section_style: str = "blocks"
    shuffled: bool = False  # the pairs take their axes in an order that only `axis_map` can tell

    @property
    def q_heads(self) -> int:
        return self.heads[0]

    @property
    def kv_heads(self) -> int:
        return self.heads[1]

    def but(self, **changes: object) -> Self:
        """Sections keep their proportions when the rotary size changes."""
        case = super().but(**changes)
        if self.sections and "sections" not in changes and case.rotary_size != self.rotary_size:
            return case.but(sections=in_proportion(self.sections, case.rotary_size // 2))
        return case

    def validate(self) -> None:
        super().validate()
        choose("probe", self.probe, probes.PROBES)
        low, high = self.exponents
        require(-149 <= low <= high <= 60, "exponents must rise, from -149 to at most 60")
        for count in self.heads:
            require_range("a number of heads", count, 1, MAX_HEADS)
        elements = self.tokens * max(self.heads) * self.head_size
        require_range("the number of elements", elements, 0, MAX_ELEMENTS)
        choose("section_style", self.section_style, SECTION_STYLES)
        wanted = f"three counts that sum to the {self.rotary_size // 2} pairs"
        require(self.sections_fit, f"sections must be {wanted}, not {self.sections}")

    @property
    def sections_fit(self) -> bool:
        counts, pairs = self.sections, self.rotary_size // 2
        return counts is None or (len(counts) == 3 and min(counts) >= 0 and sum(counts) == pairs)

    def values(self, name: str, heads: int) -> Tensor:
        exponents = within_half(self.exponents) if self.dtype == "float16" else self.exponents
        shape, stream = (self.tokens, heads, self.head_size), Stream(self.seed, name)
        return probes.rows(stream, self.probe, exponents, torch_dtype(self.dtype), *shape)

    def axis_map(self) -> Tensor | None:
        if not self.sections:
            return None
        axes = torch.tensor(section_axes(self.sections, self.section_style), dtype=torch.int32)
        return axes[Stream(self.seed, "axes").permutation(len(axes))] if self.shuffled else axes

    def positions(self) -> Tensor:
        text = draw_positions(self, self.tokens)
        if not self.sections:
            return text
        return among_images(Stream(self.seed, "images"), text, self.max_position + 1)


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
    """With an `axis_map`, the positions are [3, tokens]. With `weights`, a norm comes first."""

    case: RopeCase
    q: Tensor
    k: Tensor
    positions: Tensor
    table: Table
    axis_map: Tensor | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # by the name of the argument

    def angles(self) -> Tensor:
        """A row of cosines and sines for each token."""
        rows = self.table.at(self.positions.flatten().contiguous())
        if self.axis_map is None:
            return rows
        return mrope_angles(torch.arange(len(rows)).view_as(self.positions), rows, self.axis_map)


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
    used = positions.unique()
    length = max([case.max_position, *used[-1:].tolist()]) + 1 + case.spare_rows
    known = torch.arange(length) if 2 * pairs * length <= _FULL_TABLE else used
    t = 2 * stream.uniform(len(known), pairs).double() - 1
    signs = stream.signs(len(known), 1, pairs).double()
    if case.slow:
        t /= 1 << (torch.arange(pairs) * 20 // pairs)
        signs[..., 1:] = 1
    t[known == 0], signs[known == 0] = 0, 1
    rows = torch.stack([1 - t * t, 2 * t], 1) * signs / (1 + t * t)[:, None]
    return Table(length, known, rows.flatten(1).float().to(case.kept_in("cos_sin", "float32")))
