"""The `ssm` op, which is Mamba-2's recurrence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.expectations import Expectations, Within
from oracle.core.explain import investigate
from oracle.core.formats import Precision
from oracle.core.op import Condition, Config, Explanation
from oracle.core.sizes import Size, chance, counted
from oracle.core.violation import Violation
from oracle.ops.state import batch
from oracle.ops.state.definition import recurrence
from oracle.ops.state.op import StateOp
from oracle.ops.state.overflow import overflow
from oracle.ops.state.ssm import probes
from oracle.ops.state.ssm.bound import bounds
from oracle.ops.state.ssm.mistakes import SLIPS
from oracle.ops.state.ssm.probes import SsmCase
from oracle.reference import ssm as reference
from oracle.spec.case import Tensors
from oracle.spec.definition import Piece
from oracle.spec.keywords import Axis
from oracle.spec.probes import PROBES

if TYPE_CHECKING:
    from jaxtyping import Float, Float32

HEADS = (
    *((1, 1), (2, 1), (2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 2), (6, 2), (6, 3)),
    *((5, 1), (8, 2), (8, 8), (12, 4), (16, 8), (24, 1), (48, 1), (64, 8), (80, 1), (128, 8)),
)
HEAD_SIZES = (16, 16, 16, 24, 32, 32, 48, 64, 64, 64, 80, 96, 128)
STATE_SIZES = (16, 16, 16, 24, 32, 32, 48, 64, 96, 128, 128, 192, 256)
_TILE, _MOST_INTERPRETED = 2**11, 2**16  # elements of a state: in one program, and in all
# Their terms are few or of one sign, so the bound stays well under the sums.
_SHARP_PROBES = ("positive", "positive", "negative", "spike", "outliers")


class Scanned(NamedTuple):
    out: Float[Tensor, "tokens q_heads head_size"]
    state: Float[Tensor, "q_heads head_size state_size"]


@recurrence(
    heads=Axis(HEADS, of="q_heads groups"),
    head_size=Axis(usual=HEAD_SIZES),
    state_size=Axis(usual=STATE_SIZES),
)
def ssm(
    x: Float[Tensor, "tokens q_heads head_size"],
    dt: Float[Tensor, "tokens q_heads"],
    a: Float32[Tensor, " q_heads"],
    b: Float[Tensor, "tokens groups state_size"],
    c: Float[Tensor, "tokens groups state_size"],
    state: Float[Tensor, "q_heads head_size state_size"],
    dt_bias: Float32[Tensor, " q_heads"] | None = None,
    skip: Float32[Tensor, " q_heads"] | None = None,
    gate: Float[Tensor, "tokens q_heads head_size"] | None = None,
) -> Scanned:
    return Scanned(*reference.ssm(x, dt, a, b, c, state, dt_bias=dt_bias, skip=skip, gate=gate))


@ssm.requires
def groups_divide_heads(q_heads: int, groups: int) -> bool:
    return q_heads % groups == 0


ssm.ordinary(probes.activations)
ssm.exact(probes.counting)
ssm.probe(probes.dripping)
ssm.bound(bounds)
for cause, sentence, formula in SLIPS:
    ssm.mistake(cause, sentence)(formula.run)


def draw_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """Where the dtype holds them, some values are past the range of float16."""
    high = 4 if precision.largest < 2**16 else 20
    return rng.choice([(0, 0), (0, 0), (0, 0), (-3, 3), (-6, -3), (high - 3, high)])


@ssm.extend
class Ssm(StateOp[SsmCase]):
    case_base = SsmCase
    weight_names = ("dt_bias", "skip")
    draw_exponents = staticmethod(draw_exponents)

    def tiles(self, case: SsmCase) -> int:
        heads, head, cells = case.state_shape
        return heads * -(-head * cells // _TILE)

    def generate(self, rng: Random, config: Config, size: Size) -> SsmCase:
        """An interpreter takes minutes over many large heads, so it gets them only if declared."""
        most = _MOST_INTERPRETED // (config["head_size"] * config["state_size"])
        if size.interpreted and not self.declared_sizes("heads") and config["heads"][0] > most:
            config = {**config, "heads": rng.choice([x for x in HEADS if x[0] <= max(most, 2)])}
        return super().generate(rng, config, size)

    def draw_values(self, rng: Random, case: SsmCase) -> SsmCase:
        """`dripping` shows nothing in a few tokens, and has no other use."""
        case = super().draw_values(rng, case)
        if case.probe in self.definition.exact_probes:
            return case.but(exponents=(0, 0))
        if chance(rng, 0.7 if case.max_query_len > 600 else 0.2 * (case.max_query_len > 16)):
            return case.but(probe="dripping", exponents=(0, 0))
        return case.but(
            probe=rng.choice([*PROBES, *_SHARP_PROBES]),
            steps=rng.choice(("usual", "usual", "wide")),
            decay=rng.choice(("usual", "usual", "weak", "steep")),
            wide_gate="gate" in case.given and chance(rng, 0.3),
        )

    def expectations(self, inputs: Tensors[SsmCase], formula: Piece | None = None) -> Expectations:
        """A mistake that makes d negative may overflow. It then foresees nothing of that head."""
        found = super().expectations(inputs, formula)
        out, state = found["out"], found["state"]
        if not (formula and isinstance(out, Within) and isinstance(state, Within)):
            return found
        largest = self.precision(inputs.case.dtype).largest
        fits = (out.values.abs() < largest).all((0, 2)) & (state.values.abs() < largest).all(
            (0, 2, 3)
        )
        return {
            "out": replace(out, judged=batch.judged_rows(inputs.case)[:, None] & fits),
            "state": replace(state, judged=fits.expand(len(state.values), -1)),
        }

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        found = super().explain(violation, caller)
        return found or investigate(self, violation, caller, partial(overflow, _milder))

    def conditions(self, case: SsmCase) -> Iterator[Condition[SsmCase]]:
        yield from super().conditions(case)
        if case.steps == "wide":
            yield Condition("wide_steps", "dt + dt_bias from -40 to 40", case.but(steps="usual"))
        if case.decay != "usual":
            phrase = "a near 0" if case.decay == "weak" else "a down to -1,000"
            yield Condition(f"{case.decay}_decay", phrase, case.but(decay="usual"))
        if case.wide_gate:
            yield Condition("wide_gate", "gates of some hundreds", case.but(wide_gate=False))

    def state_in_words(self, case: SsmCase) -> list[str]:
        sizes = case.sizes
        heads = f"{counted(sizes['q_heads'], 'head')} of {sizes['head_size']}"
        return [f"{heads} in {counted(sizes['groups'], 'group')}", f"N {sizes['state_size']}"]


def _milder(case: SsmCase) -> Iterator[tuple[SsmCase, str]]:
    yield case.but(wide_gate=False), "It is in the gate's SiLU: the case passes with gates near 1."
    yield case.but(exponents=(0, 0)), "The same case passes with x and the state near 1."
    weak = case.but(probe="normal", steps="usual", decay="weak")
    yield weak, "It passes with small steps and weak decay, as when exp(-a d) is formed."
