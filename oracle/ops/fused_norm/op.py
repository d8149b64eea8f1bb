"""Drawing, shrinking and the results of a norm with a residual, a gate or groups."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING

from oracle.core.case import require
from oracle.core.expectations import Expectations, Outputs, Within
from oracle.core.op import Condition, Config, Result
from oracle.core.sizes import Size, chance, fewer
from oracle.core.views import ROW_VIEWS
from oracle.declare import dtype_name
from oracle.ops.fused_norm.bound import sum_bound
from oracle.ops.fused_norm.case import SCALARS, FusedCase
from oracle.spec.case import Tensors
from oracle.spec.op import DefinedOp

if TYPE_CHECKING:
    from oracle.spec.definition import Piece

_PHRASES = {
    "residual": "a residual",
    "gate": "a gate",
    "activation": "the sigmoid as the activation",
    "gate_first": "the gate before the norm",
    "group_size": "groups of lanes",
}


class FusedNorm(DefinedOp[FusedCase]):
    case_base = FusedCase
    written = ("x", "residual")

    def validate(self) -> None:
        for name in filter(self.kernel.names, ("activation", "gate_first")):
            require(self.kernel.names("gate"), f"{name} says how to gate; name `gate` as well")
        super().validate()

    @functools.cached_property
    def _needs_residual(self) -> bool:
        """A kernel that names it always gets one, unless its default or its type allows None."""
        parameter = inspect.signature(self.kernel.function).parameters.get("residual")
        return parameter is not None and not re.search("None|Optional", str(parameter))

    def mismatch(self, case: FusedCase) -> str | None:
        if self._needs_residual and "residual" not in case.given:
            return "the case has no residual, and the kernel has no default of None for it"
        return super().mismatch(case) if case.has_whole_groups else "its groups are not whole"

    # Drawing. What a kernel does not name takes no part in it.

    @functools.cached_property
    def _axes(self) -> dict[str, tuple[str, Sequence[object]]]:
        drawn = {name for name in SCALARS if self.kernel.names(name)} - {"group_size"}
        return {x: y for x, y in super()._axes.items() if x in drawn or x not in SCALARS}

    def _small_case(self) -> FusedCase:
        case = super()._small_case()
        return case.but(given=tuple(filter(self.kernel.names, case.given)))

    def draw_values(self, rng: Random, case: FusedCase) -> FusedCase:
        case = super().draw_values(rng, case)
        if self.kernel.names(*_PHRASES):
            case = case.but(views=case.views | self.draw_views(rng, {"out": ROW_VIEWS}))
        if self._needs_residual:
            case = case.but(given=tuple(dict.fromkeys(["residual", *case.given])))
        if "gate" not in case.given:
            return case.but(activation="silu", gate_first=False)
        # A closed gate makes squares that underflow, and only eps hides that.
        hidden = case.eps > self.drawn_precision(case.dtype).sums.tiny * 2**26
        return case.but(large_gates=chance(rng, 0.5) and (hidden or not case.gate_first))

    def generate(self, rng: Random, config: Config, size: Size) -> FusedCase:
        case = super().generate(rng, config, size)
        if not self.kernel.names("group_size") or chance(rng, 0.25):
            return case
        # An interpreted kernel may run a program for each group.
        most = 2 * size.work // max(case.sizes["rows"], 1) if size.interpreted else math.inf
        return self._in_range(case.but(group_size=_draw_group(rng, case.sizes["width"], most)))

    # Shrinking.

    def conditions(self, case: FusedCase) -> Iterator[Condition[FusedCase]]:
        for each in super().conditions(case):
            yield replace(each, phrase=_PHRASES.get(each.name, each.phrase))
        if case.large_gates and "gate" in case.given:
            yield Condition("large_gates", "gates of some hundreds", case.but(large_gates=False))

    def smaller(self, case: FusedCase) -> Iterator[tuple[str, FusedCase]]:
        yield from super().smaller(case)
        if lanes := case.group_size:
            count = case.sizes["width"] // lanes
            yield from (("groups", case.having(width=n * lanes)) for n in fewer(count))
            for n in fewer(lanes):
                yield "group_size", case.having(width=count * n, group_size=n)

    def sizes_in_words(self, case: FusedCase) -> list[str]:
        return [*super().sizes_in_words(case), *(_PHRASES[name] for name in case.given)]

    # Results.

    @property
    def normed(self) -> str:
        """The name of the norm's result. A kernel with a residual may leave it in x."""
        return "x" if self.kernel.names("residual") and not self.kernel.names("out") else "out"

    def results(self, inputs: Tensors[FusedCase]) -> Sequence[Result]:
        (out,) = super().results(inputs)
        found = [out._replace(name=self.normed, dtype=inputs.case.kept_in(self.normed))]
        if "residual" in inputs.case.given:
            found.append(out._replace(name="residual", dtype=inputs.case.dtype_of("residual")))
        elif self.kernel.names("residual"):  # given None, it may still return a second value
            found.append(out._replace(name="unjudged", optional=True))
        return found

    def expectations(
        self, inputs: Tensors[FusedCase], formula: Piece | None = None
    ) -> Expectations:
        if not (of_the_norm := super().expectations(inputs, formula)):
            return {}
        found = {self.normed: of_the_norm["out"]}
        if "residual" in inputs.tensors:
            x, residual = (inputs.tensors[name].double() for name in ("x", "residual"))
            kept = dtype_name(inputs.case.dtype_of("residual"))
            bound = sum_bound(x, residual, self.precision(kept))
            found["residual"] = Within(x + residual, bound, secondary=True)
        return found

    def defined(self, inputs: Tensors[FusedCase], outputs: Outputs) -> Outputs:
        return {name: x for name, x in outputs.items() if name != "unjudged"}


def _draw_group(rng: Random, width: int, most_groups: float) -> int:
    """Mostly a few groups, as Mamba-2 has, or groups of a head's size. Otherwise any divisor."""
    low = [n for n in range(1, math.isqrt(width) + 1) if width % n == 0]
    counts = sorted(n for n in {*low, *(width // n for n in low)} if n <= max(most_groups, 2))
    usual = [n for n in counts if 1 < n <= 16 or width // n in (64, 128, 256)]
    return width // rng.choice(usual if usual and chance(rng, 0.7) else counts)
