"""Drawing, shrinking and the law of an op whose tokens do not affect each other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from oracle.core.bench import Bench
from oracle.core.formats import Precision
from oracle.core.laws import identical
from oracle.core.op import Condition, Config, Inputs, Law, Op
from oracle.core.sizes import Size, chance, counted, fewer, token_count
from oracle.ops.rowwise.case import RowCase
from oracle.ops.rowwise.probes import PROBES

R = TypeVar("R", bound=RowCase)

_COUNTS = {"1,024": 1024, "2^16": 2**16}
_BULK = 5 * 2**23  # the work of a case with many wide rows: some millions of elements


def goals_past(noun: str, count: float = math.inf) -> list[str]:
    """The goals that so many of something meet: by default, all of them."""
    return [f"over {name} {noun}" for name, least in _COUNTS.items() if count > least]


def draw_count(rng: Random, size: Size, cost: float) -> int:
    """How many rows of `cost` elements a case has. Now and then there are none."""
    if size.edge is None and not size.extreme and chance(rng, 0.02):
        return 0
    return token_count(rng, size, max(int(cost), 1) * (8 if size.interpreted else 1))


def draw_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """Ordinary sizes, sizes at which eps matters, or the ends of what the arithmetic can hold."""
    # The sum of up to 2^16 squares of 4.5 x 2^high must fit, and so must one such value.
    high = min(
        int(math.log2(precision.largest)) - 2, (int(math.log2(precision.sums.largest)) - 21) // 2
    )
    high = max(high, 0)
    low = round(math.log2(precision.tiny)) - (1 if precision.tiny > 2**-100 else 8)
    if eps < 2.0**-100 or precision.rounds_inputs or precision.sums.tiny > 2**-100:
        low = -3  # nothing would hide a square that underflows
    root = max(round(math.log2(eps or 1) / 2), low)
    ranges = [(0, 0), (-3, 5), (root - 2, root + 2), (root - 2, root + 2), (low, high), (7, 13)]
    first, last = rng.choice([*ranges, (low, low + 12), (high - 3, high)])
    return min(max(first, low), high), min(max(last, low), high)


def draw_sizes(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """The exponents of the norm's rows, but none so low that a result may be flushed to 0."""
    low, high = draw_exponents(rng, precision, eps)
    least = min(round(math.log2(precision.tiny)) + 6, 0)
    return max(low, least), max(high, least)


class RowOp(Op[R, Inputs]):
    extremes: tuple[str, ...] = ("tokens", "elements", "tokens")
    noun = "token"
    per_token: tuple[str, ...]  # the fields of the inputs that have a row for each token

    @property
    def goals(self) -> Sequence[str]:
        return goals_past(f"{self.noun}s")

    def reached(self, case: R) -> set[str]:
        return set(goals_past(f"{self.noun}s", case.tokens))

    def facts(self) -> tuple[str, ...]:
        return ("head_size", "tokens", *super().facts())

    def draw_rows(
        self,
        rng: Random,
        config: Config,
        size: Size,
        views: Mapping[str, Sequence[str]],
        eps: float = 1.0,
    ) -> dict[str, Any]:
        """The fields of a `RowCase`. Some rows are as small as the root of `eps`."""
        if size.extreme == "elements" and self.device == "cpu" and not size.interpreted:
            config, size = self._heavy(rng, config), size._replace(work=_BULK)
        return {
            **config,
            "seed": rng.randrange(2**31),
            "views": self.draw_views(rng, views),
            "tokens": draw_count(rng, size, 6 * self.weight(config)),
            "probe": rng.choice([name for name in ("normal", *PROBES) if eps or name != "hollow"]),
            "exponents": draw_sizes(rng, self.precision(config["dtype"]), eps),
        }

    def _heavy(self, rng: Random, config: Config) -> Config:
        """Large cases are given light configurations, but a model's rows are many and wide."""
        axes = self.axes()
        others = [{axis: rng.choice(values) for axis, values in axes.items()} for _ in range(5)]
        return max([config, *filter(self.allows, others)], key=self.weight)

    def conditions(self, case: R) -> Iterator[Condition[R]]:
        if not case.tokens:
            one = case.but(tokens=1)
            yield Condition("no_tokens", f"no {self.noun}s", one, "no_empty_sequences")
        yield from super().conditions(case)

    def plainer(self, case: R) -> Iterator[R]:
        if case.probe != "normal":
            yield case.but(probe="normal")
        yield from (case.but(exponents=each) for each in narrower(case.exponents))

    def smaller(self, case: R) -> Iterator[tuple[str, R]]:
        return (("tokens", case.but(tokens=tokens)) for tokens in fewer(case.tokens))

    def nearby(self, case: R) -> Iterator[tuple[str, R]]:
        counts = (case.tokens - 1, case.tokens + 1)
        return ((counted(n, self.noun), case.but(tokens=n)) for n in counts if n > 0)

    def in_words(self, case: R, *parts: str) -> str:
        """`describe`, with the op's own parts in the middle."""
        rest = [*sizes_in_words(case.exponents), f"{case.probe} probe"]
        return ", ".join([counted(case.tokens, self.noun), *parts, case.dtype, *rest])

    def laws(self) -> Sequence[Law]:
        return [Law("alone against batched", self._alone, self.weight_of("batch_invariant"))]

    def _alone(self, bench: Bench, case: R) -> None:
        """The last token alone gives the rows that it gives in the batch."""
        inputs: Any = self.build(case)
        together, one = bench.call(inputs), case.but(tokens=1)
        if case.tokens > 1 and not self.refusal(one):
            last = {name: getattr(inputs, name)[-1:] for name in self.per_token}
            alone = bench.call(replace(inputs, case=one, **last))
            with bench.trait("batch_invariant"):
                identical(alone, {name: rows[-1:] for name, rows in together.items()})


def narrower(exponents: tuple[int, int]) -> list[tuple[int, int]]:
    """Ordinary sizes, then each half of the range."""
    low, high = exponents
    middle = (low + high) // 2
    halves = [(middle + 1, high), (low, middle)] if low < high else []
    return [] if exponents == (0, 0) else [(0, 0), *halves]


def sizes_in_words(exponents: tuple[int, int]) -> list[str]:
    powers = " to ".join(f"2^{exponent}" for exponent in dict.fromkeys(exponents))
    return [] if exponents == (0, 0) else [f"values near {powers}"]
