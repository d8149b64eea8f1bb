"""Functions from a few integers to one, compared exactly."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

import torch

from oracle.core.caller import Caller
from oracle.core.case import Case, require, require_range
from oracle.core.expectations import Exact, Expectations
from oracle.core.explain import Diagnosis, investigate
from oracle.core.memory import Memory
from oracle.core.op import Config, Explanation, Op, Result
from oracle.core.sizes import Size, fewer
from oracle.core.violation import Violation
from oracle.declare import MAX_HEAD_SIZE, MAX_HEADS, MAX_PAGE_SIZE
from oracle.reference.page_maths import TPU_TABLE_ENTRIES

LIMITS = {
    "max_model_len": 2**25,
    "max_seqs": TPU_TABLE_ENTRIES,
    "page_size": MAX_PAGE_SIZE,
    "kv_heads": MAX_HEADS,
    "head_size": MAX_HEAD_SIZE,
    "bits": 32,
}


@dataclass(frozen=True, kw_only=True)
class Numbers(Case):
    """Each op reads the fields that are its arguments."""

    dtype: str = "int64"
    max_model_len: int = 1
    max_seqs: int = 1
    page_size: int = 1
    kv_heads: int = 1
    head_size: int = 1
    bits: int = 32

    def validate(self) -> None:
        require(self.dtype == "int64" and not self.views, "page maths has no dtype and no views")
        for name, most in LIMITS.items():
            require_range(name, getattr(self, name), 1, most)
        require(32 % self.bits == 0, f"bits must divide 32, and {self.bits} does not")


@dataclass(frozen=True)
class Question:
    case: Numbers


class PageMaths(Op[Numbers, Question]):
    judge_name = "exact"
    case_type = Numbers
    lacks = dict.fromkeys(("verify", "capture", "bench"), "it is arithmetic on a few integers")
    formula: ClassVar[Callable[..., int]]
    mistakes: ClassVar[Mapping[Explanation, Callable[..., int]]] = {}  # common wrong formulas

    @abstractmethod
    def draw_arguments(self, rng: Random, config: Config) -> Mapping[str, int]:
        """The arguments, mostly on or beside a threshold. `config` has the declared sizes."""

    def facts(self) -> tuple[str, ...]:
        return self.arguments

    def not_applicable(self) -> list[str]:
        return []

    def axes(self) -> Mapping[str, Sequence[Any]]:
        declared = {"page_size": self.options.page_sizes, "head_size": self.options.head_sizes}
        return {axis: sizes for axis, sizes in declared.items() if sizes and axis in self.arguments}

    def generate(self, rng: Random, config: Config, size: Size) -> Numbers:
        drawn = {**self.draw_arguments(rng, config), **config}
        numbers: dict[str, Any] = {name: min(max(n, 1), LIMITS[name]) for name, n in drawn.items()}
        return Numbers(**numbers)

    def twin(self, case: Numbers) -> Numbers:
        """One argument differs, so an answer that was kept under the others is wrong."""
        other = self.generate(Random(self.describe(case)), self.config(case), Size(1, 1))
        name = self.arguments[sum(self.numbers(case).values()) % len(self.arguments)]
        twin = case.but(**{name: getattr(other, name)})
        return case if self.refusal(twin) else twin

    def smaller(self, case: Numbers) -> Iterator[tuple[str, Numbers]]:
        for name, value in self.numbers(case).items():
            options = (
                [n for n in (32, 16, 8, 4, 2) if n > value] if name == "bits" else fewer(value)
            )
            yield from ((name, case.but(**{name: option})) for option in options)

    def nearby(self, case: Numbers) -> Iterator[tuple[str, Numbers]]:
        for name, value in self.numbers(case).items():
            for other in (value // 2, value * 2) if name == "bits" else (value - 1, value + 1):
                yield f"{name} {other:,}", case.but(**{name: other})

    def numbers(self, case: Numbers) -> dict[str, int]:
        return {name: getattr(case, name) for name in self.arguments}

    def describe(self, case: Numbers) -> str:
        return ", ".join(f"{name} {value:,}" for name, value in self.numbers(case).items())

    def build(self, case: Numbers) -> Question:
        return Question(case)

    def pack(self, inputs: Question, memory: Memory) -> Mapping[str, Any]:
        return self.numbers(inputs.case)

    def results(self, inputs: Question) -> Sequence[Result]:
        return [Result("result", (), torch.int64)]

    def expectations(self, inputs: Question) -> Expectations:
        return {"result": Exact(torch.tensor(type(self).formula(**self.numbers(inputs.case))))}

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return investigate(self, violation, caller, self._other_formula)

    def _other_formula(self, diagnosis: Diagnosis) -> Explanation | None:
        """The one rival that gives the kernel's answer on this case and on sixty others."""
        rng, config = Random("rivals"), self.config(diagnosis.case)
        calls = diagnosis.calls(others=[self.generate(rng, config, Size(1, 1)) for _ in range(60)])
        answers = [(self.numbers(call.inputs.case), int(call.outputs["result"])) for call in calls]
        fitting = [
            explanation
            for explanation, mistake in self.mistakes.items()
            if all(mistake(**numbers) == answer for numbers, answer in answers)
        ]
        return fitting[0] if diagnosis.first and len(fitting) == 1 else None
