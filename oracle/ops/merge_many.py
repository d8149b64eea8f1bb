"""The `merge_many` op: any number of attention results over disjoint keys, joined.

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

from oracle.core.expectations import AnyOf, Outputs, Within
from oracle.core.formats import FORMATS, Precision
from oracle.core.op import Condition, Config
from oracle.core.sizes import HEAD_SIZES, Size, chance, counted
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.explain.merge import wrong_merge
from oracle.ops.lses import MAX_LSE, MERGED_HEADS, LseCase, Merged, Merging
from oracle.reference import merge
from oracle.spec.case import Tensors
from oracle.spec.definition import op
from oracle.spec.keywords import Axis
from oracle.spec.probes import PROBES

if TYPE_CHECKING:
    from jaxtyping import Float, Float32

PARTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64)
ORDERS = ("random", "one heavy", "rising", "falling")
EMPTIES = {
    "some": "some parts empty",
    "last": "the last parts empty",
    "first": "the first parts empty",
    "all but one": "all parts but one empty",
    "all": "all parts empty",
}
MARKS = {"-inf": -math.inf, "+inf": math.inf, "NaN": math.nan}
_MOST_LANES = 2**19  # in all parts of one token: 64 parts of 64 heads of 128
_MOST_ELEMENTS = 5 * 2**20
_W = FORMATS["float32"].unit


@op(
    parts=Axis(usual=PARTS, most=max(PARTS)),
    tokens=Axis(batch=True),
    heads=Axis((*MERGED_HEADS[:8], *MERGED_HEADS), of="q_heads kv_heads"),
    head_size=(*HEAD_SIZES, 512),
)
def merge_many(
    outs: Float[Tensor, "parts tokens q_heads head_size"],
    lses: Float32[Tensor, "parts tokens q_heads"],
    lse_base: float = math.e,
) -> Merged:
    nats = math.log(lse_base)
    out, lse = merge.merge_many(outs, lses * nats)
    return Merged(out, lse / nats)


@merge_many.bound
def bounds(
    outs: Tensor, lses: Tensor, lse_base: float, exact: tuple[Tensor, Tensor], precision: Precision
) -> tuple[AnyOf, Within]:
    """An online kernel may take the weight of what it has so far as 1 less the next part's."""
    (out, lse), nats, unit = exact, math.log(lse_base), precision.weights.unit
    steps, empty = max(len(lses) - 1, 1), ~lses.isfinite()
    shares = ((lses - lse) * nats).exp().masked_fill(empty, 0)[..., None]
    size = (lses * nats).abs().masked_fill(empty, 0).amax(0)
    drift = 6 * _W * steps * (3 + math.log(steps) + 2 * size)  # of an exponent, in float32
    fine = (1 + 5 * unit) * (drift.expm1()[..., None] + 4 * steps * precision.sums.unit)
    roundings = 4 * unit + (1 + precision.rounds_inputs) * precision.operands.unit
    relative = fine + (1 + 5 * unit) * roundings
    sizes = outs.abs_().masked_fill_(empty[..., None], 0)
    (forwards, largest), (backwards, _) = (_inherited(sizes, shares, way) for way in (1, -1))
    bound = out.abs().mul_(precision.result.unit).add_(2 * (1 + steps) * precision.tiny)
    bound.addcmul_(relative, (shares * sizes).sum(0))
    bound.add_(largest, alpha=4 * _W * steps).add_(sizes.sum(0), alpha=2 * precision.weights.tiny)
    extras = relative * forwards, relative * backwards, fine * largest
    either = AnyOf(*(Within(out, bound + extra) for extra in extras))
    lse_bound = (drift + 2 * unit + 2 * steps * precision.sums.unit) / nats
    return either, Within(lse, lse_bound, secondary=True)


def _inherited(sizes: Tensor, shares: Tensor, way: int) -> tuple[Tensor, Tensor]:
    """The sum of each part's share times the largest size before it, and the largest of all."""
    total, largest = torch.zeros_like(sizes[0]), torch.zeros_like(sizes[0])
    for part in range(len(sizes))[::way]:
        total.addcmul_(shares[part], largest)
        torch.maximum(largest, sizes[part], out=largest)
    return total, largest


@dataclass(frozen=True, kw_only=True)
class ManyCase(LseCase):
    order: str = "random"  # of the LSEs along the parts
    empty: str = ""  # which parts are empty: in the last row, and in about half of the others
    marks: tuple[str, ...] = ("-inf",)  # the LSEs that they have

    def validate(self) -> None:
        super().validate()
        choose("order", self.order, ORDERS)
        choose("pattern of empty parts", self.empty, ("", *EMPTIES))
        for mark in self.marks or ("",):
            choose("mark", mark, MARKS)


@merge_many.probe
def swamped(parts: int, tokens: int, q_heads: int, head_size: int, case: ManyCase) -> Outputs:
    """Equal outputs, of one heavy part and many equally light ones, which a narrow sum loses."""
    return {"outs": case.rows_of("outs", tokens, q_heads, head_size).repeat(parts, 1, 1, 1)}


@merge_many.prepare
def log_sums(case: ManyCase) -> dict[str, Tensor]:
    """They are in the kernel's own base. Some are whole numbers, so that 0 and ties occur."""
    stream = Stream(case.seed, "lses")
    parts, *rows = (case.sizes[name] for name in ("parts", "tokens", "q_heads"))
    away = stream.uniform(parts, *rows)
    light = _numbers(parts) != _some_part(stream, parts, *rows)
    if case.probe == "swamped":
        away = -(1 + 2 * away[0]) / 3 * light
    elif case.order == "one heavy":
        away = -(1 + away) / 2 * light
    else:
        away = away * light * stream.signs(*rows)
    if case.order in ("rising", "falling"):
        away = away.sort(0, descending=case.order == "falling").values
    lses = case.level + 2 * stream.normal(*rows) + case.gap * away
    lses = torch.where(stream.integers(8, *rows) == 0, lses.round(), lses).clamp(-MAX_LSE, MAX_LSE)
    marks = torch.tensor([MARKS[mark] for mark in case.marks])
    marked = marks[stream.integers(len(marks), parts, *rows)]
    return {"lses": torch.where(_empty(case, parts, *rows), marked, lses)}


def _numbers(parts: int) -> Tensor:
    return torch.arange(parts)[:, None, None]


def _some_part(stream: Stream, parts: int, *rows: int) -> Tensor:
    """For each row. The first and the last are the likeliest."""
    return (stream.integers(2 * parts, *rows) - parts // 2).clamp(0, parts - 1)


def _empty(case: ManyCase, parts: int, tokens: int, heads: int) -> Tensor:
    """bool [parts, tokens, heads]. The heads of a token agree, unless the seed is odd."""
    stream, rows = Stream(case.seed, "empty"), (tokens, heads if case.seed % 2 else 1)
    part, live = _numbers(parts), _some_part(stream, parts, *rows)
    empty = {
        "": part < 0,
        "some": (stream.uniform(parts, *rows) < stream.uniform(*rows)) & (part != live),
        "last": part > live.clamp(max=max(parts - 2, 0)),
        "first": part < live.clamp(min=min(parts - 1, 1)),
        "all but one": part != live,
        "all": part >= 0,
    }[case.empty]
    chosen = stream.signs(*rows) > 0
    chosen[-1:, -1] = True
    return (empty & chosen).expand(parts, tokens, heads)


@merge_many.unused
def empty_outputs(lses: Tensor) -> dict[str, Tensor]:
    return {"outs": ~lses.isfinite()}


merge_many.explains(wrong_merge)


@merge_many.extend
class MergeMany(Merging[ManyCase]):
    case_base = ManyCase
    unused_in_words = "an empty part's output"

    def allows(self, config: Config) -> bool:
        lanes = config["parts"] * config["heads"][0] * config["head_size"]
        return lanes <= _MOST_LANES or self.options.declares("heads")

    def draw_shape(self, rng: Random, case: ManyCase, size: Size) -> ManyCase:
        """Where one token is more than the allowance, there is only one."""
        if self._work(case.sizes, size) > size.work:
            return case
        drawn = super().draw_shape(rng, case, size)
        most = _MOST_ELEMENTS // math.prod(self.signature.tensors["outs"].at(case.sizes))
        return drawn.having(tokens=min(drawn.sizes["tokens"], max(most, 1)))

    def draw_values(self, rng: Random, case: ManyCase) -> ManyCase:
        case = super().draw_values(rng, case).but(order=rng.choice(("random", *ORDERS)))
        if case.probe == "swamped":  # some weights are just below the dtype's roundoff
            other = rng.choice(list(PROBES))
            case = case.but(gap=13) if chance(rng, 0.3) else case.but(probe=other)
        if not chance(rng, 0.5):
            return case.but(unused="zero")
        marks = rng.choice((["-inf"], ["-inf"], ["-inf"], ["+inf"], ["NaN"], MARKS))
        return case.but(empty=rng.choice(list(EMPTIES)), marks=tuple(marks))

    def conditions(self, case: ManyCase) -> Iterator[Condition[ManyCase]]:
        for mark in case.marks if case.empty else ():
            if mark != "-inf":
                rest = case.but(marks=tuple(x for x in case.marks if x != mark) or ("-inf",))
                name, phrase = f"empty_mark_{mark.strip('+').lower()}", f"{mark} as an empty LSE"
                yield Condition(name, phrase, rest, "empty_is_minus_inf")
        yield from super().conditions(case)
        if case.empty:
            full = case.but(empty="", unused="zero")
            yield Condition("empty_parts", "an empty part", full, "no_empty_sequences")

    def waivers_needed(self, inputs: Tensors[ManyCase]) -> set[str]:
        lses = inputs.tensors["lses"]
        marks = lses[~lses.isfinite()]
        needed = {
            "no_empty_sequences": len(marks),
            "empty_is_minus_inf": (marks != -math.inf).any(),
        }
        return {waiver for waiver, needs in needed.items() if needs}

    def plainer(self, case: ManyCase) -> Iterator[ManyCase]:
        if case.order != "random":
            yield case.but(order="random")
        yield from super().plainer(case)

    def sizes_in_words(self, case: ManyCase) -> list[str]:
        return [counted(case.sizes["parts"], "part"), *super().sizes_in_words(case)]

    def lses_in_words(self, case: ManyCase) -> list[str]:
        order = [case.order] * (case.order != "random")
        return [*super().lses_in_words(case), *order, *filter(None, [EMPTIES.get(case.empty)])]
