"""The `merge_states` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

import torch

from oracle.core.bench import Bench, match_results
from oracle.core.case import require
from oracle.core.compare import Score
from oracle.core.explain import investigate, stray_write, unwritten
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Outputs, Result
from oracle.core.paged.op import TOKEN_VIEWS
from oracle.core.sizes import HEAD_SIZES, HEADS, Size, chance, counted
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.merge_states.bound import judge_merge
from oracle.ops.merge_states.case import EMPTIES, MAX_LSE, SPREADS, MergeCase, States, build
from oracle.ops.merge_states.explain import wrong_merge
from oracle.ops.rowwise.op import RowOp

# On each side of where exp leaves float16, float32 and float64, and of the usual finite masks.
_LEVELS = (0, 8, 15, 30, 80, 95, 110, 135, 300, 800, 1500, 5000, 12_000, MAX_LSE - 1000)
_GAPS = (0, 1, 3, 8, 16, 40, 120, 300, 3000, 2 * MAX_LSE)
_HEADS = (*dict.fromkeys((count, count) for count, _ in HEADS), (64, 64), (128, 128))
_SIDES = {"a": "side a empty", "b": "side b empty", "both": "both sides empty"}
_STATES = ("out_a", "lse_a", "out_b", "lse_b")


class MergeStates(RowOp[MergeCase, States]):
    name = "merge_states"
    case_type = MergeCase
    arguments = (*_STATES, "out", "lse")
    per_token = _STATES

    def facts(self) -> tuple[str, ...]:
        return ("q_heads", "kv_heads", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        options = self.options
        sizes = options.head_sizes or (*HEAD_SIZES, 512)
        heads = options.heads or (*_HEADS[:4], *_HEADS)
        return {"dtype": options.dtypes, "head_size": sizes, "heads": heads}

    def weight(self, config: Config) -> float:
        return 2 * config["heads"][0] * config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> MergeCase:
        views = {
            **dict.fromkeys(("out_a", "out_b"), TOKEN_VIEWS),
            **dict.fromkeys(("lse_a", "lse_b"), ("fused", "spaced")),
        }
        case = MergeCase(
            **self.draw_rows(rng, config, size, views),
            level=rng.choice(_LEVELS) * rng.choice((1, -1)) if chance(rng, 0.6) else 0,
            gap=rng.choice((1, 3, 3, *_GAPS)),
        )
        if not chance(rng, 0.5):
            return case
        return case.but(
            empty=tuple(rng.sample(EMPTIES, rng.randint(1, 3))),
            spread=rng.choice((*SPREADS, "tokens", "heads")),
            unused=rng.choice(("zero", "large", "nan", "nan", "inf")),
        )

    def conditions(self, case: MergeCase) -> Iterator[Condition[MergeCase]]:
        if case.empty and case.unused in ("nan", "inf"):
            phrase = f"{'NaN' if case.unused == 'nan' else 'infinity'} in an empty side's output"
            yield Condition("stale_output", phrase, case.but(unused="large"), "finite_unused_slots")
        for side in case.empty:
            others = case.but(empty=tuple(each for each in case.empty if each != side))
            yield Condition(f"empty_{side}", _SIDES[side], others, "no_empty_sequences")
        yield from super().conditions(case)
        if abs(case.level) > 8:
            yield Condition("far_lse", f"LSEs near {case.level:,}", case.but(level=0))
        if case.gap > 3:
            yield Condition("wide_gap", f"LSEs up to {case.gap:,} apart", case.but(gap=3))

    def plainer(self, case: MergeCase) -> Iterator[MergeCase]:
        if case.empty:
            spreads = SPREADS[: SPREADS.index(case.spread)]
            yield from (case.but(spread=spread) for spread in spreads)
        if case.unused != "zero":
            yield case.but(unused="zero")
        yield from super().plainer(case)

    def smaller(self, case: MergeCase) -> Iterator[tuple[str, MergeCase]]:
        yield from super().smaller(case)
        sign = -1 if case.level < 0 else 1
        yield from (("level", case.but(level=sign * n)) for n in _LEVELS if n < abs(case.level))
        yield from (("gap", case.but(gap=gap)) for gap in _GAPS if 0 < gap < case.gap)

    def describe(self, case: MergeCase) -> str:
        heads = f"{counted(case.q_heads, 'head')} of {case.head_size}"
        lses = f"LSEs near {case.level:,} and up to {case.gap:,} apart"
        return self.in_words(case, heads, lses, *(_SIDES[side] for side in case.empty))

    def build(self, case: MergeCase) -> States:
        return build(case)

    def offer(self, inputs: States, memory: Memory) -> Mapping[str, Any]:
        return vars(inputs)

    def results(self, inputs: States) -> Sequence[Result]:
        shape = tuple(inputs.out_a.shape)
        lse = Result("lse", shape[:2], torch.float32, optional=True)
        return [Result("out", shape, inputs.out_a.dtype), lse]

    def judge(self, inputs: States, outputs: Outputs) -> Score:
        precision = self.precision(inputs.case.dtype)
        return judge_merge(inputs, outputs, self.options.lse_base, precision)

    def explain(self, violation: Violation, bench: Bench | None) -> Explanation | None:
        return investigate(self, violation, bench, stray_write, unwritten, wrong_merge)

    def adopt(self, arguments: Mapping[str, Any], returned: Any) -> tuple[States, Outputs]:
        given = [self.given(arguments, name, 3 if "out" in name else 2) for name in _STATES]
        out_a, lse_a, out_b, lse_b = given
        require(out_a.shape == out_b.shape, "out_a and out_b must have the same shape")
        tokens, heads, head_size = out_a.shape
        fits = lse_a.shape == lse_b.shape == (tokens, heads)
        require(fits, f"lse_a and lse_b must be [tokens, heads], here [{tokens}, {heads}]")
        dtype = dtype_name(out_a.dtype)
        case = MergeCase(dtype=dtype, tokens=tokens, heads=(heads, heads), head_size=head_size)
        case.validate()
        inputs = States(case, *(tensor.cpu() for tensor in given))
        outputs = match_results(returned, self.results(inputs), {})
        shared = {x.data_ptr() for x in given} & {x.data_ptr() for x in outputs.values()}
        require(not tokens or not shared, "pass clones of the states from before the call")
        return inputs, {name: tensor.cpu() for name, tensor in outputs.items()}
