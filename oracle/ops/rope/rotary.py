"""The part of an op that concerns its rotation: the style, the rotary size and the positions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import TypeVar

from oracle.core.case import require
from oracle.core.formats import Precision
from oracle.core.op import Condition, Config, Inputs, Op
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.ops.rope.case import ORDERS, Rotary
from oracle.spec.magnitudes import moderate

R = TypeVar("R", bound=Rotary)

ARGUMENTS = ("q", "k", "positions", "cos_sin", "interleaved")
_FACTORS = (1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.75, 0.4, 0.9)
_GOALS = {"positions past 2^15": 2**15, "positions past 2^16": 2**16}
_FAR = (2**13, 2**15, 2**15, 2**16, 2**16, 2**16, 2**17)
_FARTHEST = (2**16, 2**17, 2**18, 2**20)
_TABLE_ELEMENTS = 2**25  # the most that is drawn, since a kernel may cast the whole table


class RotaryOp(Op[R, Inputs]):
    """It comes first among an op's bases, and adds to what the others draw and shrink."""

    extremes: tuple[str, ...] = ("tokens", "positions", "tokens", "elements")
    retypable: Mapping[str, str] = {"cos_sin": "float32"}
    weight_names: Sequence[str] = ("cos_sin",)
    rotated_rows = "tokens"  # the attribute of a case that counts its positions

    @property
    def goals(self) -> Sequence[str]:
        return [*super().goals, *_GOALS]

    def reached(self, case: R) -> set[str]:
        met = {goal for goal, position in _GOALS.items() if case.last_position >= position}
        return super().reached(case) | met

    def validate(self) -> None:
        super().validate()
        missing = [name for name in ARGUMENTS[:4] if not self.kernel.names(name)]
        require(not missing, f"{self.name} must take {' and '.join(missing)}")

    def facts(self) -> tuple[str, ...]:
        return ("rotary_size", *super().facts())

    def rotary_axes(self) -> Mapping[str, Sequence[object]]:
        styles = (False, True) if self.kernel.names("interleaved") else (False,)
        return {"rotary_factor": _FACTORS, "interleaved": styles}

    def allows(self, config: Config) -> bool:
        return config["head_size"] > 1 and super().allows(config)

    def draw_rotary(self, rng: Random, case: R, size: Size) -> R:
        """The case with its positions and its table drawn."""
        top = edgy(rng, max(size.tokens, 300))
        if size.extreme == "positions" or chance(rng, 0.4 if size.extreme else 0.1):
            edges = _FARTHEST if size.extreme == "positions" else _FAR
            edge = rng.choice(
                [n for n in edges if n * case.rotary_size <= _TABLE_ELEMENTS] or [top]
            )
            top = edge + rng.choice((0, 1, edgy(rng, edge // 4), edge // 4))
        return case.but(
            max_position=top,
            order=rng.choice((*ORDERS, "runs", "random", "random")),
            spare_rows=rng.choice((0, 0, 1, 7, 100)),
            slow=chance(rng, 0.15),
        )

    def conditions(self, case: R) -> Iterator[Condition[R]]:
        yield from super().conditions(case)
        if case.interleaved:
            yield Condition("interleaved", "interleaved pairs", case.but(interleaved=False))
        if case.rotary_factor != 1:
            phrase = "a rotary size below the head size"
            yield Condition("partial_rotary", phrase, case.but(rotary_factor=1.0))
        if case.max_position > 255:
            phrase = f"positions up to {case.max_position:,}"
            yield Condition("far_positions", phrase, case.but(max_position=255))
        if case.order not in ("rising", "from_zero") or case.max_position < self._run_end(case):
            phrase = "positions that are not consecutive"
            run = case.but(order="rising")
            run = run.but(max_position=max(run.max_position, self._run_end(run)))
            yield Condition("scattered_positions", phrase, run)

    def _run_end(self, case: R) -> int:
        """The least `max_position` at which rising positions do not wrap round."""
        return getattr(case, self.rotated_rows) - 1 if case.order == "rising" else 0

    def moderated(self, case: R, precision: Precision) -> R:
        return case.but(exponents=moderate(vars(case)["exponents"], precision))

    def smaller_rotary(self, case: R) -> Iterator[tuple[str, R]]:
        end = self._run_end(case)  # a run that does not wrap stays so
        for position in fewer(case.max_position, max(end, 1) if end <= case.max_position else 1):
            yield "positions", case.but(max_position=position)
        if case.spare_rows or case.slow:
            yield "table", case.but(spare_rows=0, slow=False)

    def nearby(self, case: R) -> Iterator[tuple[str, R]]:
        yield from super().nearby(case)
        if case.max_position > 1:
            below = case.max_position - 1
            yield f"positions up to {below:,}", case.but(max_position=below)


def rotary_in_words(case: Rotary) -> str:
    style = ", interleaved" if case.interleaved else ""
    positions = f"{case.order} positions up to {case.last_position:,}"
    positions = "positions from 0" if case.order == "from_zero" else positions
    return f"rotary size {case.rotary_size}{style}, {positions}"
