"""The `causal_conv` op. docs/ops/mamba.md derives its bound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from random import Random
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.compare import Score
from oracle.core.expectations import Outputs
from oracle.core.explain import investigate
from oracle.core.formats import FORMATS, Precision
from oracle.core.op import Explanation
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.ops.state import batch
from oracle.ops.state.definition import recurrence
from oracle.ops.state.op import StateOp
from oracle.ops.state.overflow import overflow
from oracle.reference import conv
from oracle.spec.case import Tensors

if TYPE_CHECKING:
    from jaxtyping import Float

    from oracle.ops.state.case import StateCase

_W, _FLUSH = FORMATS["float32"].unit, FORMATS["float32"].tiny
_SILU_SLOPE = 1.1


class Convolved(NamedTuple):
    out: Float[Tensor, "tokens channels"]
    state: Float[Tensor, "channels width-1"]


@recurrence(width=[2, 3, 3, 4, 4, 4, 5, 6, 7], silu=[False, True])
def causal_conv(
    x: Float[Tensor, "tokens channels"],
    weight: Float[Tensor, "channels width"],
    state: Float[Tensor, "channels width-1"],
    bias: Float[Tensor, " channels"] | None = None,
    silu: bool = False,
) -> Convolved:
    return Convolved(*conv.causal_conv(x, weight, state, bias=bias, silu=silu))


@causal_conv.ordinary
def activations(
    case: StateCase, tokens: int, seqs: int, channels: int, width: int, random: Stream
) -> dict[str, Tensor]:
    """The state holds earlier rows of the same kind as x."""
    return {
        "x": case.rows_of("x", tokens, channels),
        "state": case.rows_of("state", seqs, width - 1, channels).mT,
        "weight": random.normal(channels, width) / 2,
        "bias": random.normal(channels) * 2.0 ** case.exponents[0],
    }


@causal_conv.exact
def whole_numbers(
    tokens: int, seqs: int, channels: int, width: int, random: Stream
) -> dict[str, Tensor]:
    """No input or weight is 0, so each tap of each token counts."""

    def draw(most: int, *shape: int) -> Tensor:
        return (1 + random.integers(most, *shape)) * random.signs(*shape)

    return {
        "x": draw(7, tokens, channels),
        "state": draw(7, seqs, channels, width - 1),
        "weight": draw(3, channels, width),
        "bias": draw(8, channels),
    }


@causal_conv.bound
def bounds(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None,
    silu: bool,
    width: int,
    exact: Convolved,
    precision: Precision,
) -> tuple[Tensor, None]:
    """One rounding of each term, and a sum. The state is a copy."""
    bias = x.new_zeros(len(weight)) if bias is None else bias
    size = conv.causal_conv(x.abs(), weight.abs(), state.abs(), bias=bias.abs()).out
    unit = precision.operands.unit
    if unit * size.max() <= 1 and all(map(is_whole, (weight, bias, state, x))):
        unit = 0
    share = (1 + 2 * precision.rounds_inputs) * unit + (width + 2) * precision.sums.unit
    bound = share * size + (width + 1) * precision.tiny
    if silu:
        bound = _SILU_SLOPE * bound + silu_error(size, exact[0])
    return bound, None


def is_whole(values: Tensor) -> bool:
    return torch.equal(values, values.round())


def silu_error(size: Tensor, silu: Tensor) -> Tensor:
    """Of float32's y sigmoid(y), where |y| is at most `size`."""
    return (8 + 2 * size) * _W * silu.abs() + _FLUSH * (1 + size)


@causal_conv.mistake(
    "misordered-taps", "The taps are reversed: weight[:, 0] meets the newest input."
)
def reversed_taps(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    return causal_conv(x, weight.flip(1), state, bias, silu)


@causal_conv.mistake("misordered-state", "The state's columns are taken newest first.")
def newest_first(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    out, state = causal_conv(x, weight, state.flip(1), bias, silu)
    return Convolved(out, state.flip(1))


@causal_conv.mistake("misordered-bias", "The bias is added after the SiLU, not before it.")
def late_bias(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    out, state = causal_conv(x, weight, state, None, silu)
    return Convolved(out if bias is None else out + bias, state)


@causal_conv.mistake("stored-outputs", "The state keeps the last outputs, not the last inputs.")
def stored_outputs(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    out, _ = causal_conv(x, weight, state, bias, silu)
    return Convolved(out, causal_conv(out, weight, state).state)


@causal_conv.mistake(
    "short-sequence", "A sequence shorter than the state drops the old columns that should stay."
)
def old_columns_dropped(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    out, _ = causal_conv(x, weight, state, bias, silu)
    return Convolved(out, causal_conv(x, weight, torch.zeros_like(state)).state)


@causal_conv.mistake(
    "short-sequence", "A sequence shorter than the state does not shift the old columns left."
)
def old_columns_unshifted(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    out, _ = causal_conv(x, weight, state, bias, silu)
    return Convolved(out, causal_conv(x, weight, state.roll(len(x), 1)).state)


@causal_conv.mistake("dropped-taps", "Only the four newest taps are used.")
def four_taps(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool, width: int
) -> Convolved:
    return causal_conv(x, weight * (torch.arange(width) >= width - 4), state, bias, silu)


@causal_conv.mistake("dropped-taps", "The oldest tap is left out.")
def oldest_tap_dropped(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool, width: int
) -> Convolved:
    return causal_conv(x, weight * (torch.arange(width) > 0), state, bias, silu)


@causal_conv.mistake("signed-zero", "The state keeps -0 as 0.", 'assumes=["unsigned_zeros"]')
def zeros_unsigned(
    x: Tensor, weight: Tensor, state: Tensor, bias: Tensor | None, silu: bool
) -> Convolved:
    return causal_conv(x + 0.0, weight, state + 0.0, bias, silu)


def draw_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    """Mostly sizes at which the SiLU bends. Also those at which exp(y) or float16 overflows."""
    high = 8 if precision.largest < 2**16 else 24
    return rng.choice([(0, 0), (0, 0), (-3, 3), (-8, -4), (3, 7), (-12, high), (high - 3, high)])


@causal_conv.extend
class CausalConv(StateOp):
    sliding = True
    limits: ClassVar[Mapping[str, int]] = {"channels": 16384}
    draw_exponents = staticmethod(draw_exponents)

    def judge(self, inputs: Tensors[StateCase], outputs: Outputs) -> Score:
        """The zeros that a sequence without a state starts from may have either sign."""
        if "unsigned_zeros" in self.waived:  # so may all. Adding 0 makes each of them positive
            inputs = inputs.having(**{name: inputs.tensors[name] + 0.0 for name in ("x", "state")})
            return super().judge(inputs, {**outputs, "state": outputs["state"] + 0.0})
        runs = batch.runs(inputs) if inputs.case.fresh else []
        state, slots = outputs["state"].clone(), batch.written(runs)
        for run in runs:
            first, (slot, *_) = next(iter(run.stores.items()))
            if not run.start:
                state[slots[slot], :, : max(inputs.case.state_shape[1] - first, 0)] += 0.0
        return super().judge(inputs, {**outputs, "state": state})

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        found = super().explain(violation, caller)
        return found or investigate(self, violation, caller, partial(overflow, _milder))


def _milder(case: StateCase) -> Iterator[tuple[StateCase, str]]:
    yield case.having(silu=False), "It is in the SiLU, as when exp(y) is formed for a large y."
    yield case.but(probe="normal", exponents=(0, 0)), "The same case passes with values near 1."
