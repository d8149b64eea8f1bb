"""The `rope` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

import torch

from oracle.core.caller import Caller, match_results
from oracle.core.case import require
from oracle.core.expectations import Expectations
from oracle.core.explain import Diagnosis, investigate, stray_write, unwritten
from oracle.core.memory import Memory
from oracle.core.op import Config, Explanation, Outputs, Result
from oracle.core.paged.op import heads_in_words
from oracle.core.sizes import HEAD_SIZES, HEADS, Size
from oracle.core.views import TOKEN_VIEWS
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.rope.bound import expect_rope
from oracle.ops.rope.case import RopeCase, Rotation, Table, build
from oracle.ops.rope.explain import overread, wrong_rotation
from oracle.ops.rope.rotary import ARGUMENTS, RotaryOp, rotary_in_words
from oracle.ops.rowwise.op import RowOp
from oracle.spec.definition import op


@op
class Rope(RotaryOp[RopeCase, Rotation], RowOp[RopeCase, Rotation]):
    name = "rope"
    case_type = RopeCase
    features = ("interleaved",)
    arguments = ARGUMENTS
    per_token = ("q", "k", "positions")

    def facts(self) -> tuple[str, ...]:
        return ("q_heads", "kv_heads", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return {
            "dtype": self.options.dtypes,
            "head_size": self.options.head_sizes or HEAD_SIZES,
            "heads": self.options.heads or HEADS,
            **self.rotary_axes(),
        }

    def cost(self, config: Config) -> float:
        return 1.5 * sum(config["heads"]) * config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> RopeCase:
        rows = self.draw_rows(rng, config, size, dict.fromkeys("qk", TOKEN_VIEWS))
        return self.draw_rotary(rng, RopeCase(**rows), size)

    def smaller(self, case: RopeCase) -> Iterator[tuple[str, RopeCase]]:
        yield from super().smaller(case)
        yield from self.smaller_rotary(case)

    def describe(self, case: RopeCase) -> str:
        heads = f"{heads_in_words(*case.heads)} of {case.head_size}"
        return self.in_words(case, heads, rotary_in_words(case))

    def build(self, case: RopeCase) -> Rotation:
        return build(case)

    def pack(self, inputs: Rotation, memory: Memory) -> Mapping[str, Any]:
        return pack(inputs, memory)

    def results(self, inputs: Rotation) -> Sequence[Result]:
        return results(inputs)

    def expectations(self, inputs: Rotation) -> Expectations:
        return expect_rope(inputs, self.precision(inputs.case.dtype))

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        def rotation(diagnosis: Diagnosis) -> Explanation | None:
            return wrong_rotation(diagnosis, diagnosis.case.but(tokens=7))

        return investigate(self, violation, caller, stray_write, overread, rotation, unwritten)

    def from_arguments(
        self, arguments: Mapping[str, Any], returned: Any
    ) -> tuple[Rotation, Outputs]:
        """q and k among the arguments are copies from before an in-place call."""
        q, k = (self.given(arguments, name, 3) for name in "qk")
        positions = self.given(arguments, "positions", 1).long().cpu().contiguous()
        cos_sin = self.given(arguments, "cos_sin", 2)
        (length, size), head_size = cos_sin.shape, q.shape[2]
        require(len(q) == len(k) == len(positions), "q, k and positions must have the same tokens")
        require(k.shape[2] == head_size, "q and k must have the same head size")
        fits = size % 2 == 0 and 0 < size <= head_size
        require(fits, f"cos_sin needs an even width of at most {head_size}, not {size}")
        require(((positions >= 0) & (positions < length)).all(), "a position lies outside cos_sin")
        case = RopeCase(
            dtype=dtype_name(q.dtype),
            tokens=len(q),
            heads=(q.shape[1], k.shape[1]),
            head_size=head_size,
            rotary_factor=min((size + 0.5) / head_size, 1),
            interleaved=bool(arguments.get("interleaved", False)),
        )
        case.validate()
        table = Table(length, torch.arange(length), cos_sin.cpu())
        inputs = Rotation(case, q.cpu(), k.cpu(), positions, table)
        outputs = match_results(returned, results(inputs), {})
        shared = {q.data_ptr(), k.data_ptr()} & {x.data_ptr() for x in outputs.values()}
        require(not len(q) or not shared, "pass clones of q and k from before the call")
        return inputs, {name: tensor.cpu() for name, tensor in outputs.items()}


def pack(rotation: Rotation, memory: Memory) -> dict[str, Any]:
    rotation.table.put(memory)
    return vars(rotation) | {"interleaved": rotation.case.interleaved}


def results(rotation: Rotation) -> list[Result]:
    named = (("q", rotation.q), ("k", rotation.k))
    return [Result(name, tuple(x.shape), x.dtype) for name, x in named]
