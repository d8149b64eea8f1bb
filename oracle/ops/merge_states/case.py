"""The recipe of one merge, and the tensors that it builds."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import require_range
from oracle.core.paged.case import FILLS
from oracle.core.paged.pool import garbage
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.rowwise.case import HeadsCase

MAX_LSE = 20_000
EMPTIES = ("a", "b", "both")
SPREADS = ("all", "tokens", "heads")


@dataclass(frozen=True, kw_only=True)
class MergeCase(HeadsCase):
    """In each row one LSE is near `level`, and the other lies up to `gap` above or below it."""

    level: int = 0
    gap: int = 1
    empty: tuple[str, ...] = ()  # which sides are empty, in some rows
    spread: str = "all"  # those rows are all rows, some tokens, or some heads of some tokens
    unused: str = "zero"  # what an empty side's output holds

    def validate(self) -> None:
        super().validate()
        require_range("level", self.level, -MAX_LSE, MAX_LSE)
        require_range("gap", self.gap, 0, 2 * MAX_LSE)
        for side in self.empty:
            choose("empty side", side, EMPTIES)
        choose("spread", self.spread, SPREADS)
        choose("fill of empty sides", self.unused, ("zero", *FILLS))


@dataclass(frozen=True)
class States:
    """The LSEs are in the kernel's own base."""

    case: MergeCase
    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor


def build(case: MergeCase) -> States:
    sides = []
    for name, lse, empty in zip("ab", _lses(case), _empty(case), strict=True):
        out = case.values(name, case.q_heads)
        out[empty] = 0 if case.unused == "zero" else garbage(case.unused, out.dtype)
        sides += [out, lse.masked_fill(empty, -math.inf)]
    return States(case, *sides)


def _lses(case: MergeCase) -> Tensor:
    """[2, tokens, heads]. Some are whole numbers, so that 0 and ties occur."""
    stream, shape = Stream(case.seed, "lse"), (case.tokens, case.q_heads)
    near = case.level + 2 * stream.normal(*shape)
    lses = torch.stack([near, near + case.gap * stream.uniform(*shape) * stream.signs(*shape)])
    lses = torch.where(stream.signs(*shape) > 0, lses, lses.flip(0))
    lses = torch.where(stream.integers(8, *shape) == 0, lses.round(), lses)
    return lses.clamp(-MAX_LSE, MAX_LSE)


def _empty(case: MergeCase) -> Tensor:
    """bool [2, tokens, heads]. The last row is of the first kind in `empty`."""
    kinds = [*case.empty, *[None] * (1 if not case.empty else 0 if case.spread == "all" else 2)]
    sides = torch.tensor([[kind in (side, "both") for kind in kinds] for side in "ab"])
    heads = case.q_heads if case.spread == "heads" else 1
    chosen = Stream(case.seed, "empty").integers(len(kinds), case.tokens, heads)
    chosen[-1:, -1] = 0
    return sides[:, chosen].expand(2, case.tokens, case.q_heads)
