"""Drawing, shrinking and the law of an op whose tokens do not affect each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from oracle.core.caller import Caller
from oracle.core.op import Condition, Config, Inputs, Law, Op
from oracle.core.sizes import Size, chance, counted, fewer, goals_past, token_count
from oracle.ops.rowwise.case import RowCase
from oracle.spec.magnitudes import draw_sizes, narrower, sizes_in_words
from oracle.spec.probes import PROBES

R = TypeVar("R", bound=RowCase)

_BULK = 5 * 2**23  # the work of a case with many wide rows: some millions of elements


def draw_count(rng: Random, size: Size, cost: float) -> int:
    """How many rows of `cost` elements a case has. Now and then there are none."""
    if size.edge is None and not size.extreme and chance(rng, 0.02):
        return 0
    return token_count(rng, size, max(int(cost), 1) * (8 if size.interpreted else 1))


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
            "tokens": draw_count(rng, size, 6 * self.cost(config)),
            "probe": rng.choice([name for name in ("normal", *PROBES) if eps or name != "hollow"]),
            "exponents": draw_sizes(rng, self.precision(config["dtype"]), eps),
        }

    def _heavy(self, rng: Random, config: Config) -> Config:
        """Large cases are given light configurations, but a model's rows are many and wide."""
        axes = self.axes()
        others = [{axis: rng.choice(values) for axis, values in axes.items()} for _ in range(5)]
        return max([config, *filter(self.allows, others)], key=self.cost)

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
        rest = [*sizes_in_words(case.exponents), self.values_in_words(case)]
        return ", ".join([counted(case.tokens, self.noun), *parts, case.dtype, *rest])

    def laws(self) -> Sequence[Law]:
        return [Law("alone against batched", self._alone, self.weight_of("batch_invariant"))]

    def _alone(self, caller: Caller, case: R) -> None:
        """The last token alone gives the rows that it gives in the batch."""
        inputs: Any = self.build(case)
        together, one = caller.call(inputs), case.but(tokens=1)
        if case.tokens > 1 and not self.refusal(one):
            last = {name: getattr(inputs, name)[-1:] for name in self.per_token}
            alone = caller.call(replace(inputs, case=one, **last))
            caller.agree(
                "batch_invariant", alone, {name: rows[-1:] for name, rows in together.items()}
            )
