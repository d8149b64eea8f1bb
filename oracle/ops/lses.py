"""What the merges of attention states share: their sizes, and how far their LSEs lie from 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from oracle.core.case import require_range
from oracle.core.op import Condition
from oracle.core.recorded.excerpt import RECORDED
from oracle.core.sizes import HEADS, chance, counted
from oracle.spec.case import DefinedCase
from oracle.spec.op import DefinedOp

if TYPE_CHECKING:
    from jaxtyping import Float, Float32
    from torch import Tensor

MAX_LSE = 20_000
# On each side of where exp leaves float16, float32 and float64, and of the usual finite masks.
_LEVELS = (0, 8, 15, 30, 80, 95, 110, 135, 300, 800, 1500, 5000, 12_000, MAX_LSE - 1000)
_GAPS = (0, 1, 3, 8, 16, 40, 120, 300, 3000, 2 * MAX_LSE)
_HEADS = (*dict.fromkeys((count, count) for count, _ in HEADS), (64, 64), (128, 128))
MERGED_HEADS = (*_HEADS[:4], *_HEADS)


class Merged(NamedTuple):
    out: Float[Tensor, "tokens q_heads head_size"]
    lse: Float32[Tensor, "tokens q_heads"] | None


@dataclass(frozen=True, kw_only=True)
class LseCase(DefinedCase):
    """In each row one LSE is near `level`, and the others lie up to `gap` above or below it."""

    level: int = 0
    gap: int = 1

    def validate(self) -> None:
        super().validate()
        require_range("level", self.level, -MAX_LSE, MAX_LSE)
        require_range("gap", self.gap, 0, 2 * MAX_LSE)


L = TypeVar("L", bound=LseCase)


class Merging(DefinedOp[L]):
    heads_seen = 0

    def draw_values(self, rng: Random, case: L) -> L:
        level = rng.choice(_LEVELS) * rng.choice((1, -1)) if chance(rng, 0.6) else 0
        return super().draw_values(rng, case).but(level=level, gap=rng.choice((1, 3, 3, *_GAPS)))

    def telling(self, rng: Random, case: L) -> L:
        """Every part has a share of the result."""
        while empty := next(
            (x for x in self.conditions(case) if x.waiver == "no_empty_sequences"), None
        ):
            case = empty.without
        return case.but(gap=1)

    def conditions(self, case: L) -> Iterator[Condition[L]]:
        yield from super().conditions(case)
        if abs(case.level) > 8:
            yield Condition("far_lse", f"LSEs near {case.level:,}", case.but(level=0))
        if case.gap > 3:
            yield Condition("wide_gap", f"LSEs up to {case.gap:,} apart", case.but(gap=3))

    def smaller(self, case: L) -> Iterator[tuple[str, L]]:
        yield from super().smaller(case)
        sign = -1 if case.level < 0 else 1
        yield from (("level", case.but(level=sign * n)) for n in _LEVELS if n < abs(case.level))
        yield from (("gap", case.but(gap=gap)) for gap in _GAPS if 0 < gap < case.gap)

    def sizes_in_words(self, case: L) -> list[str]:
        sizes = case.sizes
        heads = f"{counted(sizes['q_heads'], 'head')} of {sizes['head_size']}"
        lses = [] if case.probe == RECORDED else self.lses_in_words(case)
        return [counted(sizes["tokens"], "token"), heads, *lses]

    def lses_in_words(self, case: L) -> list[str]:
        return [f"LSEs near {case.level:,} and up to {case.gap:,} apart"]
