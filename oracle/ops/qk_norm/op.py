"""The `qk_norm` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from oracle.core.bench import Bench, match_results
from oracle.core.case import require
from oracle.core.compare import Score
from oracle.core.formats import as_float32
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Outputs, Result
from oracle.core.paged.op import TOKEN_VIEWS, heads_in_words
from oracle.core.sizes import HEAD_SIZES, HEADS, Size, chance, counted, token_count
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.qk_norm.bound import judge_norm
from oracle.ops.qk_norm.case import Norm, NormCase, build
from oracle.ops.qk_norm.explain import explain
from oracle.ops.rowwise.op import RowOp, draw_exponents, sizes_in_words
from oracle.ops.rowwise.probes import PROBES

_EPS = (1e-6, 1e-5, 1e-5, 1e-8, 1e-12, 1e-4, 1e-3, 0.01)


class QkNorm(RowOp[NormCase, Norm]):
    name = "qk_norm"
    case_type = NormCase
    features: tuple[str, ...] = ("eps", "k_eps")
    arguments: tuple[str, ...] = ("q", "k", "q_weight", "k_weight", *features)
    extremes: tuple[str, ...] = ("tokens",)
    per_token = ("q", "k")

    def facts(self) -> tuple[str, ...]:
        return ("q_heads", "kv_heads", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        options = self.options
        sizes = options.head_sizes or HEAD_SIZES
        return {"dtype": options.dtypes, "head_size": sizes, "heads": options.heads or HEADS}

    def weight(self, config: Config) -> float:
        return sum(config["heads"]) * config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> NormCase:
        named = self.named_features()
        eps = as_float32(rng.choice(_EPS)) if "eps" in named else self.options.eps
        others = [other for other in map(as_float32, _EPS) if other != as_float32(eps)]
        k_eps = rng.choice(others) if "k_eps" in named and chance(rng, 0.7) else None
        probe = rng.choice([name for name in ("normal", *PROBES) if eps or name != "hollow"])
        cost = 6 * int(self.weight(config)) * (8 if size.interpreted else 1)
        empty = size.edge is None and not size.extreme and chance(rng, 0.02)
        return self.case_type(
            **config,
            seed=rng.randrange(2**31),
            views=self.draw_views(rng, dict.fromkeys(("q", "k"), TOKEN_VIEWS)),
            tokens=0 if empty else token_count(rng, size, cost),
            eps=eps,
            k_eps=k_eps,
            probe=probe,
            exponents=draw_exponents(
                rng, self.precision(config["dtype"]), eps and rng.choice((eps, k_eps or eps))
            ),
        )

    def conditions(self, case: NormCase) -> Iterator[Condition[NormCase]]:
        yield from super().conditions(case)
        if case.k_eps is not None:
            yield Condition("k_eps", "a k_eps other than eps", case.but(k_eps=None))
        if as_float32(case.eps) != as_float32(self.options.eps):
            usual = case.but(eps=self.options.eps)
            yield Condition("eps", f"an eps other than {self.options.eps:g}", usual)

    def describe(self, case: NormCase) -> str:
        heads = f"{heads_in_words(*case.heads)} of {case.head_size}"
        parts = [counted(case.tokens, "token"), heads, case.dtype, f"eps {case.eps:.3g}"]
        if case.k_eps is not None:
            parts.append(f"k_eps {case.k_eps:.3g}")
        return ", ".join([*parts, *sizes_in_words(case.exponents), f"{case.probe} probe"])

    def build(self, case: NormCase) -> Norm:
        return build(case)

    def offer(self, inputs: Norm, memory: Memory) -> Mapping[str, Any]:
        case = inputs.case
        return vars(inputs) | {"eps": case.eps, "k_eps": _k_eps(case)}

    def results(self, inputs: Norm) -> Sequence[Result]:
        return [
            Result(name, tuple(x.shape), x.dtype) for name, x in (("q", inputs.q), ("k", inputs.k))
        ]

    def judge(self, inputs: Norm, outputs: Outputs) -> Score:
        case, score = inputs.case, Score()
        for name, eps in (("q", case.eps), ("k", _k_eps(case))):
            score |= judge_norm(
                name,
                outputs[name],
                getattr(inputs, name),
                getattr(inputs, f"{name}_weight"),
                eps=eps,
                weight_offset=self.options.weight_offset,
                precision=self.precision(case.dtype),
            )
        return score

    def explain(self, violation: Violation, bench: Bench | None) -> Explanation | None:
        return explain(self, violation, bench)

    def adopt(self, arguments: Mapping[str, Any], returned: Any) -> tuple[Norm, Outputs]:
        """q and k among the arguments are copies from before an in-place call."""
        q, k = (self.given(arguments, name, 3) for name in ("q", "k"))
        q_weight, k_weight = (self.given(arguments, f"{name}_weight", 1) for name in ("q", "k"))
        fits = q.shape[2] == k.shape[2] == len(q_weight) == len(k_weight)
        require(fits, "q, k and their weights must have the same head size")
        case = NormCase(
            dtype=dtype_name(q.dtype),
            heads=(q.shape[1], k.shape[1]),
            head_size=q.shape[2],
            tokens=len(q),
            eps=float(arguments.get("eps", self.options.eps)),
            k_eps=float(arguments["k_eps"]) if "k_eps" in arguments else None,
        )
        case.validate()
        inputs = Norm(case, q.cpu(), k.cpu(), q_weight.cpu(), k_weight.cpu())
        outputs = match_results(returned, self.results(inputs), {})
        aliased = outputs["q"].data_ptr() == q.data_ptr() or outputs["k"].data_ptr() == k.data_ptr()
        require(
            not aliased or not len(q), "pass clones of q and k from before the call as arguments"
        )
        return inputs, {name: tensor.cpu() for name, tensor in outputs.items()}


def _k_eps(case: NormCase) -> float:
    return case.eps if case.k_eps is None else case.k_eps
