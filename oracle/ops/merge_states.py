"""The `merge_states` op: two attention results over disjoint keys, joined.

docs/ops/merge.md derives its bound.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.expectations import AnyOf, Within
from oracle.core.formats import FORMATS, Precision
from oracle.core.op import Condition
from oracle.core.paged.pool import garbage
from oracle.core.sizes import HEAD_SIZES, chance
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.explain.merge import wrong_merge
from oracle.ops.lses import MAX_LSE, MERGED_HEADS, LseCase, Merged, Merging
from oracle.reference import merge
from oracle.spec.definition import op
from oracle.spec.keywords import Axis

if TYPE_CHECKING:
    from jaxtyping import Float, Float32

SPREADS = ("all", "tokens", "heads")
_SIDES = {"a": "side a empty", "b": "side b empty", "both": "both sides empty"}
_W = FORMATS["float32"].unit


@op(
    tokens=Axis(batch=True),
    heads=Axis(MERGED_HEADS, of="q_heads kv_heads"),
    head_size=(*HEAD_SIZES, 512),
)
def merge_states(
    out_a: Float[Tensor, "tokens q_heads head_size"],
    lse_a: Float32[Tensor, "tokens q_heads"],
    out_b: Float[Tensor, "tokens q_heads head_size"],
    lse_b: Float32[Tensor, "tokens q_heads"],
    lse_base: float = math.e,
) -> Merged:
    nats = math.log(lse_base)
    out, lse = merge.merge_states(out_a, lse_a * nats, out_b, lse_b * nats)
    return Merged(out, lse / nats)


@merge_states.bound
def bounds(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    lse_base: float,
    exact: tuple[Tensor, Tensor],
    precision: Precision,
) -> tuple[AnyOf, Within]:
    """A kernel may take one side's weight as 1 less the other's, but always the same side's."""
    (out, lse), nats, unit = exact, math.log(lse_base), precision.weights.unit
    lses = torch.stack([lse_a, lse_b]) * nats
    empty = lses.isinf()
    share_a, share_b = (lses - lse * nats).exp().masked_fill(empty, 0)[..., None]
    drift = 6 * _W * (3 + lses.abs().masked_fill(empty, 0).sum(0))  # of an exponent, in float32
    a, b = (x.abs_().nan_to_num_(0, 0) for x in (out_a, out_b))
    roundings = 3 * unit + (1 + precision.rounds_inputs) * precision.operands.unit
    relative = (1 + 4 * unit) * (drift.expm1()[..., None] + roundings + 4 * precision.sums.unit)
    floor = 4 * _W + 2 * precision.weights.tiny
    bound = out.abs().mul_(precision.result.unit).add_(4 * precision.tiny)
    bound.addcmul_(a, relative * share_a + floor).addcmul_(b, relative * share_b + floor)
    either = AnyOf(
        Within(out, bound.addcmul(b, relative * share_a * ~empty[1, ..., None])),
        Within(out, bound.addcmul(a, relative * share_b * ~empty[0, ..., None])),
    )
    return either, Within(lse, (drift + unit + 2 * precision.sums.unit) / nats, secondary=True)


@dataclass(frozen=True, kw_only=True)
class MergeCase(LseCase):
    """`unused` is what an empty side's output holds."""

    empty: tuple[str, ...] = ()  # which sides are empty, in some rows
    spread: str = "all"  # those rows are all rows, some tokens, or some heads of some tokens

    def validate(self) -> None:
        super().validate()
        for side in self.empty:
            choose("empty side", side, _SIDES)
        choose("spread", self.spread, SPREADS)


@merge_states.prepare
def states(case: MergeCase, tokens: int, q_heads: int, head_size: int) -> dict[str, Tensor]:
    """The LSEs are in the kernel's own base."""
    found: dict[str, Tensor] = {}
    lses, empties = _lses(case, tokens, q_heads), _empty(case, tokens, q_heads)
    for side, lse, empty in zip("ab", lses, empties, strict=True):
        out = case.rows_of(side, tokens, q_heads, head_size)
        out[empty] = 0 if case.unused == "zero" else garbage(case.unused, out.dtype)
        found |= {f"out_{side}": out, f"lse_{side}": lse.masked_fill(empty, -math.inf)}
    return found


def _lses(case: MergeCase, *shape: int) -> Tensor:
    """[2, tokens, heads]. Some are whole numbers, so that 0 and ties occur."""
    stream = Stream(case.seed, "lse")
    near = case.level + 2 * stream.normal(*shape)
    lses = torch.stack([near, near + case.gap * stream.uniform(*shape) * stream.signs(*shape)])
    lses = torch.where(stream.signs(*shape) > 0, lses, lses.flip(0))
    lses = torch.where(stream.integers(8, *shape) == 0, lses.round(), lses)
    return lses.clamp(-MAX_LSE, MAX_LSE)


def _empty(case: MergeCase, tokens: int, heads: int) -> Tensor:
    """bool [2, tokens, heads]. The last row is of the first kind in `empty`."""
    kinds = [*case.empty, *[None] * (1 if not case.empty else 0 if case.spread == "all" else 2)]
    sides = torch.tensor([[kind in (side, "both") for kind in kinds] for side in "ab"])
    apart = heads if case.spread == "heads" else 1
    chosen = Stream(case.seed, "empty").integers(len(kinds), tokens, apart)
    chosen[-1:, -1] = 0
    return sides[:, chosen].expand(2, tokens, heads)


@merge_states.extend
class MergeStates(Merging[MergeCase]):
    case_base = MergeCase

    def draw_values(self, rng: Random, case: MergeCase) -> MergeCase:
        case = super().draw_values(rng, case)
        if not chance(rng, 0.5):
            return case
        return case.but(
            empty=tuple(rng.sample(list(_SIDES), rng.randint(1, 3))),
            spread=rng.choice((*SPREADS, "tokens", "heads")),
            unused=rng.choice(("zero", "large", "nan", "nan", "inf")),
        )

    def conditions(self, case: MergeCase) -> Iterator[Condition[MergeCase]]:
        if case.empty and case.unused in ("nan", "inf"):
            phrase = f"{'NaN' if case.unused == 'nan' else 'infinity'} in an empty side's output"
            yield Condition("stale_output", phrase, case.but(unused="large"), "finite_unused_slots")
        for side in case.empty:
            others = case.but(empty=tuple(each for each in case.empty if each != side))
            yield Condition(f"empty_{side}", _SIDES[side], others, "no_empty_sequences")
        yield from super().conditions(case)

    def plainer(self, case: MergeCase) -> Iterator[MergeCase]:
        if case.empty:
            yield from (case.but(spread=x) for x in SPREADS[: SPREADS.index(case.spread)])
        if case.unused != "zero":
            yield case.but(unused="zero")
        yield from super().plainer(case)

    def lses_in_words(self, case: MergeCase) -> list[str]:
        return [*super().lses_in_words(case), *map(_SIDES.__getitem__, case.empty)]


merge_states.explains(wrong_merge)
