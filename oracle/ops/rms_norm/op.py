"""The `rms_norm` op. Its probes and its bound are those of `qk_norm`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from torch import Tensor

from oracle.core.bench import Bench, match_results
from oracle.core.case import require, require_range
from oracle.core.compare import Score
from oracle.core.explain import investigate, stray_write, unwritten
from oracle.core.formats import as_float32
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Outputs, Result
from oracle.core.sizes import Size, fewer
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.qk_norm.bound import judge_norm
from oracle.ops.rms_norm.explain import wrong_norm
from oracle.ops.rowwise import probes
from oracle.ops.rowwise.case import RowCase
from oracle.ops.rowwise.op import RowOp

_EPS = (1e-6, 1e-5, 1e-5, 1e-8, 1e-12, 1e-4, 1e-3, 0.01)
_MODELS = (
    *(64, 80, 96, 128, 256, 384, 512, 576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880),
    *(3072, 3584, 4096, 4096, 5120, 5376, 6144, 7168, 8192, 12288, 14336, 16384, 18432),
)
_ODD = (1, 2, 3, 7, 8, 17, 31, 33, 63, 65, 100, 127, 129, 255, 257, 513, 769, 1000, 1023, 1025)
_ODD_AND_WIDE = (2049, 4095, 4097, 5126, 8191, 8193, 8199, 16385, 20000, 32768, 32771, 65536)
WIDTHS = tuple(sorted((*_MODELS, *_ODD, *_ODD_AND_WIDE)))


@dataclass(frozen=True, kw_only=True)
class RmsCase(RowCase):
    """`tokens` rows of `head_size` elements."""

    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.head_size

    @property
    def rows(self) -> int:
        return self.tokens

    def validate(self) -> None:
        super().validate()
        require_range("eps", self.eps, 0, 1e6)


@dataclass(frozen=True)
class Rows:
    case: RmsCase
    x: Tensor
    weight: Tensor


class RmsNorm(RowOp[RmsCase, Rows]):
    name = "rms_norm"
    case_type = RmsCase
    features = ("eps",)
    arguments = ("x", "weight", "eps", "out")
    noun = "row"
    per_token = ("x",)

    def facts(self) -> tuple[str, ...]:
        return ("rows", "width", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        """`head_sizes` declares the widths. The default ones go past that option's limit."""
        declared = self.options.head_sizes
        sizes = {"head_size": declared} if declared else {"width": WIDTHS}
        return {"dtype": self.options.dtypes, **sizes}

    def weight(self, config: Config) -> float:
        return config.get("width") or config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> RmsCase:
        eps = as_float32(rng.choice(_EPS)) if self.kernel.names("eps") else self.options.eps
        views = {"x": ("fused", "spaced")}
        rows = self.draw_rows(rng, config, size, views, eps)
        if "width" in rows:
            rows["head_size"] = rows.pop("width")
        return RmsCase(**rows, eps=eps)

    def smaller(self, case: RmsCase) -> Iterator[tuple[str, RmsCase]]:
        yield from super().smaller(case)
        yield from (("width", case.but(head_size=width)) for width in fewer(case.width))

    def nearby(self, case: RmsCase) -> Iterator[tuple[str, RmsCase]]:
        yield from super().nearby(case)
        yield from (
            (f"width {n:,}", case.but(head_size=n)) for n in (case.width - 1, case.width + 1)
        )

    def conditions(self, case: RmsCase) -> Iterator[Condition[RmsCase]]:
        yield from super().conditions(case)
        usual = self.options.eps
        if as_float32(case.eps) != as_float32(usual):
            yield Condition("eps", f"an eps other than {usual:g}", case.but(eps=usual))

    def describe(self, case: RmsCase) -> str:
        return self.in_words(case, f"width {case.width:,}", f"eps {case.eps:.3g}")

    def build(self, case: RmsCase) -> Rows:
        x = case.values("x")
        return Rows(case, x, probes.weight(Stream(case.seed, "weight"), x.dtype, case.width))

    def offer(self, inputs: Rows, memory: Memory) -> Mapping[str, Any]:
        return {"x": inputs.x, "weight": inputs.weight, "eps": inputs.case.eps}

    def results(self, inputs: Rows) -> Sequence[Result]:
        return [Result("out", tuple(inputs.x.shape), inputs.x.dtype)]

    def judge(self, inputs: Rows, outputs: Outputs) -> Score:
        return judge_norm(
            "out",
            outputs["out"],
            inputs.x,
            inputs.weight,
            eps=inputs.case.eps,
            weight_offset=self.options.weight_offset,
            precision=self.precision(inputs.case.dtype),
        )

    def explain(self, violation: Violation, bench: Bench | None) -> Explanation | None:
        return investigate(self, violation, bench, stray_write, unwritten, wrong_norm)

    def adopt(self, arguments: Mapping[str, Any], returned: Any) -> tuple[Rows, Outputs]:
        x, weight = self.given(arguments, "x", 2), self.given(arguments, "weight", 1)
        require(x.shape[1] == len(weight), "x and weight must have the same width")
        eps = float(arguments.get("eps", self.options.eps))
        case = RmsCase(dtype=dtype_name(x.dtype), tokens=len(x), head_size=len(weight), eps=eps)
        case.validate()
        inputs = Rows(case, x.cpu(), weight.cpu())
        out = match_results(returned, self.results(inputs), {})["out"]
        require(not len(x) or out.data_ptr() != x.data_ptr(), "pass a clone of x from before")
        return inputs, {"out": out.cpu()}
