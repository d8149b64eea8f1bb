"""The `norm_rope` op: `qk_norm`, and then `rope`. docs/ops/rope.md derives its bound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import cast

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.expectations import Expectations, Within
from oracle.core.explain import Diagnosis, Step, nudged
from oracle.core.formats import as_float32
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation
from oracle.core.stream import Stream
from oracle.ops.explain.norms import NormStudy, Rows, Side
from oracle.ops.rms_norm import EPS, norm_bound
from oracle.ops.rope.arguments import Arguments
from oracle.ops.rope.bound import rope_bound, turned, turned_sizes
from oracle.ops.rope.case import RopeCase, Rotation
from oracle.ops.rope.op import Rope
from oracle.reference.norm import rms_norm
from oracle.spec import probes
from oracle.spec.definition import op
from oracle.spec.magnitudes import draw_exponents


@dataclass(frozen=True, kw_only=True)
class NormRopeCase(RopeCase):
    eps: float = 1e-6
    k_eps: float | None = None  # by default, eps

    def validate(self) -> None:
        super().validate()
        require(self.eps >= 0 and (self.k_eps or 0) >= 0, "eps is negative")


@op
class NormRope(Rope[NormRopeCase]):
    name = "norm_rope"
    case_type = NormRopeCase
    weights = ("q_weight", "k_weight")
    weight_names = weights
    retypable = {**Rope.retypable, **dict.fromkeys(weights, "auto")}  # noqa: RUF012
    features = (*Rope.features, "eps", "k_eps")
    arguments = (*Rope.arguments, *weights, "eps", "k_eps", "weight_offset")

    def cost(self, config: Config) -> float:
        return 2 * super().cost(config)

    def draw_magnitudes(self, rng: Random, case: NormRopeCase) -> NormRopeCase:
        eps = rng.choice(EPS) if self.kernel.names("eps") else self.options.eps
        k_eps = rng.choice([None, None, None, *EPS]) if self.kernel.names("k_eps") else None
        small = rng.choice([eps, eps if k_eps is None else k_eps])
        exponents = draw_exponents(rng, self.drawn_precision(case.dtype), small)
        return case.but(eps=eps, k_eps=k_eps, exponents=exponents)

    def conditions(self, case: NormRopeCase) -> Iterator[Condition[NormRopeCase]]:
        yield from super().conditions(case)
        if as_float32(case.eps) != as_float32(usual := self.options.eps):
            yield Condition("eps", f"an eps other than {usual:.3g}", case.but(eps=usual))
        if case.k_eps is not None:
            yield Condition("k_eps", "a k_eps of its own", case.but(k_eps=None))

    def describe(self, case: NormRopeCase) -> str:
        given = {"eps": case.eps, "k_eps": case.k_eps}
        words = "".join(f", {name} {x:.3g}" for name, x in given.items() if x is not None)
        return super().describe(case).replace(f", {case.dtype}", f"{words}, {case.dtype}", 1)

    def build(self, case: NormRopeCase) -> Rotation:
        plain, stream = super().build(case), Stream(case.seed, "weights")
        weights = {x: probes.weight(stream, plain.q.dtype, case.head_size) for x in self.weights}
        return replace(plain, weights={x: y.to(case.kept_in(x)) for x, y in weights.items()})

    def pack(self, inputs: Rotation, memory: Memory) -> Mapping[str, object]:
        q, k = _sides(inputs).values()
        scalars = {"eps": q.eps, "k_eps": k.eps, "weight_offset": self.options.weight_offset}
        return {**super().pack(inputs, memory), **scalars}

    def expectations(self, inputs: Rotation) -> Expectations:
        precision, offset = self.precision(inputs.case.dtype), self.options.weight_offset
        turn = inputs.angles(), inputs.case.interleaved

        def expect(x: Tensor, weight: Tensor, eps: float) -> Within:
            normed = rms_norm(x, weight, eps=eps, weight_offset=offset)
            error = norm_bound(x.double(), weight.double(), eps, offset, normed, precision)
            y, carried = turned(normed, *turn), turned_sizes(error, *turn)
            own = rope_bound(normed.abs() + error, y.abs() + carried, *turn, precision)
            return Within(y, carried + own, ~y.isnan() if not eps else None)

        return {
            name: expect(side.x, side.weight, side.eps) for name, side in _sides(inputs).items()
        }

    def studies(self) -> Sequence[Step]:
        return [*super().studies(), _wrong_norm]

    def rotation_of(self, arguments: Arguments) -> Rotation:
        plain = super().rotation_of(arguments)
        weights = {name: self.given(arguments, name, 1).cpu() for name in self.weights}
        for name, weight in weights.items():
            lanes = plain.case.head_size
            require(len(weight) == lanes, f"{name} has {len(weight)} lanes, and a head {lanes}")
        given = {"eps": self.options.eps, **arguments}
        scalars = {x: float(given[x]) for x in ("eps", "k_eps") if given.get(x) is not None}  # type: ignore[arg-type]
        case = NormRopeCase(**vars(plain.case)).but(**scalars)
        case.validate()
        return replace(plain, case=case, weights=weights)


def _sides(inputs: Rotation) -> dict[str, Side]:
    case, weights = cast(NormRopeCase, inputs.case), inputs.weights
    return {
        "q": Side(inputs.q, weights["q_weight"], case.eps),
        "k": Side(inputs.k, weights["k_weight"], case.eps if case.k_eps is None else case.k_eps),
    }


def _nudge(inputs: Rotation, stream: Stream) -> Rotation:
    weights = {name: nudged(x, stream) for name, x in inputs.weights.items()}
    return replace(inputs, q=nudged(inputs.q, stream), k=nudged(inputs.k, stream), weights=weights)


def _turn(inputs: Rotation, tokens: Tensor, normed: Tensor) -> Tensor:
    return turned(normed, inputs.angles()[tokens], inputs.case.interleaved)


def _wrong_norm(diagnosis: Diagnosis) -> Explanation | None:
    def rotated_first(rows: Rows) -> Tensor:
        """A rotation keeps a head's size, so only the weight is in the wrong place."""
        return rows.norm(weight=torch.ones(1), offset=0.0) * (rows.weight + rows.offset)

    def of_rotary_lanes(rows: Rows) -> Tensor:
        return rows.norm(rows.x[..., : diagnosis.case.rotary_size].square().mean(-1, keepdim=True))

    early = Explanation("misordered-rope", "The heads are rotated before they are normalised.")
    narrow = Explanation("dropped-lanes", "The mean of squares covers only the lanes that turn.")
    guesses = [(early, rotated_first), (narrow, of_rotary_lanes)]
    return NormStudy(norm_bound, _sides, _nudge, _turn, guesses)(diagnosis)
