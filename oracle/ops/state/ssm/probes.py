"""The values of an `ssm` case. Saved cases depend on these bits: rename a changed probe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.formats import FORMATS
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.state.case import StateCase
from oracle.ops.state.ssm.bound import ERASES, RESTS, WRITES

MOST_STEP = 40
# Each head's dt + dt_bias has one of these means, and its tokens one of these deviations.
STEPS = {
    "usual": ((-7, -5, -3, -2, 0, 2), (0.25, 1, 1, 2)),
    "wide": ((-38, -18, -12, -9, 0, 0, 5, 10, 15, 20, 25, 38), (0.5, 2, 2, 16)),
}
# Each head's -a is half to all of one of these.
RATES = {
    "usual": (0.25, 1, 2, 4, 8, 16),
    "weak": (0, 0, 2**-12, 2**-8, 2**-5, 2**-3),
    "steep": (2, 30, 100, 300, 1000, 1000),
}


@dataclass(frozen=True, kw_only=True)
class SsmCase(StateCase):
    """The probe shapes x, b, c and the state. `exponents` scale x and the state."""

    steps: str = "usual"
    decay: str = "usual"
    wide_gate: bool = False  # it reaches some hundreds

    def validate(self) -> None:
        super().validate()
        choose("range of steps", self.steps, STEPS)
        choose("range of decays", self.decay, RATES)


def _among(random: Stream, values: Sequence[float], *shape: int) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)[random.integers(len(values), *shape)]


def activations(
    case: SsmCase, tokens: int, seqs: int, q_heads: int, groups: int, head_size: int,
    state_size: int, random: Stream,
) -> dict[str, Tensor]:  # fmt: skip
    """Some states are small, since a large one hides what a small step writes."""
    means, deviations = (_among(random, each, q_heads) for each in STEPS[case.steps])
    raw = (means + deviations * random.normal(tokens, q_heads)).clamp(-MOST_STEP, MOST_STEP)
    dt_bias = (means.clamp(-8, 8) + random.normal(q_heads)) * ("dt_bias" in case.given)
    near_1 = case.but(exponents=(0, 0))
    state = case.rows_of("state", seqs, q_heads, head_size, state_size).float()
    gates = (1, 4, 16, 64) if case.wide_gate else (1,)
    found = {
        "x": case.rows_of("x", tokens, q_heads, head_size).float(),
        "dt": raw - dt_bias,
        "dt_bias": dt_bias,
        "a": -_among(random, RATES[case.decay], q_heads) * (1 - random.uniform(q_heads) / 2),
        "b": near_1.rows_of("b", tokens, groups, state_size).float(),
        "c": near_1.rows_of("c", tokens, groups, state_size).float(),
        "state": state * _among(random, (1, 1, 2**-4, 2**-8), seqs, q_heads, 1, 1),
        "skip": random.normal(q_heads),
        "gate": random.normal(tokens, q_heads, head_size) * _among(random, gates, tokens, 1, 1),
    }
    return _within_half(case, found, raw) if case.dtype == "float16" and tokens else found


def _within_half(case: SsmCase, found: dict[str, Tensor], raw: Tensor) -> dict[str, Tensor]:
    """Scale x and c so that no state, product or output can overflow float16."""
    limit = FORMATS["float16"].largest / 4
    peak = {name: found[name].abs().amax() for name in ("x", "b", "state", "skip")}
    gate = found["gate"].abs().amax().clamp(min=1) if "gate" in case.given else 1
    # The steps d, each times its later decays, sum to at most the largest d and 1 / |a|.
    d = raw.amax(0).clamp(min=0) + 1
    reach = torch.minimum(case.max_query_len * d, d + 1 / found["a"].abs())
    written = reach * peak["x"] * peak["b"]
    scale = _halved_to(limit / 4, written.maximum(peak["x"] * peak["skip"] * gate))
    read = (scale * written).amax() + peak["state"]
    query = found["c"].abs().amax() * found["c"].shape[2]
    largest = query * (read * gate).maximum(d.amax() * peak["b"])
    return found | {"x": found["x"] * scale[:, None], "c": found["c"] * _halved_to(limit, largest)}


def _halved_to(limit: float, sizes: Tensor) -> Tensor:
    """The power of two, at most 1, that brings each size under the limit."""
    return 1 / (1 << (sizes / limit).frexp().exponent.long().clamp(min=0))


def counting(
    case: SsmCase, tokens: int, seqs: int, q_heads: int, groups: int, head_size: int,
    state_size: int, random: Stream,
) -> dict[str, Tensor]:  # fmt: skip
    """A token adds a few units to one cell and reads one. A write empties a head that erases.

    In a long sequence the lanes take turns, so that a cell gets about 128 units in all.
    """

    def whole(most: int, *shape: int) -> Tensor:
        return (1 + random.integers(most, *shape)) * random.signs(*shape)

    erases = random.integers(3, q_heads) == 0
    shares = torch.where(erases, _among(random, (1 / 2, 1 / 2, 1 / 16, 1 / 256), q_heads), 15 / 16)
    raw = torch.where(random.uniform(tokens, q_heads) < shares, WRITES, RESTS)
    dt_bias = 8 * whole(2, q_heads) * ("dt_bias" in case.given)
    row, per_cell = torch.arange(tokens)[:, None], case.max_query_len // state_size
    turn = (row + torch.arange(head_size)) % (1 + per_cell // 128) == 0
    written = random.integers(state_size, tokens, groups)
    lag = _among(random, (0, 0, 0, 1, 1, 2, 17, 257), tokens, groups).long()
    read = written.gather(0, (row - lag).clamp(min=0))
    read = read.where(random.integers(8, tokens, groups) > 0, (read + 1) % state_size)
    return {
        "x": whole(3 if per_cell < 48 else 1, tokens, q_heads, head_size) * turn[:, None] / WRITES,
        "dt": raw - dt_bias,
        "dt_bias": dt_bias,
        "a": erases.float() * ERASES + 0,
        "b": torch.eye(state_size)[written],
        "c": torch.eye(state_size)[read],
        "state": whole(4, seqs, q_heads, head_size, state_size),
        "skip": WRITES * whole(2, q_heads),
        "gate": _among(random, (-1, 0.5, 1, 2, 4), tokens, q_heads, head_size),
    }


def dripping(
    case: SsmCase, tokens: int, seqs: int, q_heads: int, groups: int, head_size: int,
    state_size: int, random: Stream,
) -> dict[str, Tensor]:  # fmt: skip
    """Nothing decays, and each token adds so little that a state carried in the dtype stalls."""
    unit = max(FORMATS[case.dtype].unit, FORMATS["float16"].unit)
    drops = _among(random, [0.75 * unit / 2**n for n in range(9)], q_heads, head_size)
    return {
        "x": (8 * drops).expand(tokens, -1, -1),
        "dt": torch.full((tokens, q_heads), 8.0),
        "dt_bias": torch.zeros(q_heads),
        "a": torch.zeros(q_heads),
        "b": torch.full((tokens, groups, state_size), 2.0**-6),
        "c": random.uniform(tokens, groups, state_size) / state_size,
        "state": 1 + random.uniform(seqs, q_heads, head_size, state_size) / 8,
        "skip": random.normal(q_heads),
        "gate": random.normal(tokens, q_heads, head_size),
    }
