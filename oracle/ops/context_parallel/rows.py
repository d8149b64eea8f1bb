"""The `cp_split` and `cp_gather` ops."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, cast

import torch
from torch import Tensor

from oracle.core.any_bits import any_bits
from oracle.core.caller import Caller
from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.expectations import Exact, Expectations
from oracle.core.explain import Diagnosis, investigate, stray_write, unwritten
from oracle.core.formats import torch_dtype
from oracle.core.memory import Memory
from oracle.core.op import Config, Explanation, Result
from oracle.core.sizes import Size, chance, counted, draw_count, edgy, fewer, goals_past
from oracle.core.stream import Stream
from oracle.core.views import TOKEN_VIEWS, Activation
from oracle.core.violation import Violation
from oracle.declare import choose
from oracle.ops.context_parallel.explain import WrongFormula, other_mode, reproduced
from oracle.ops.context_parallel.ranks import RankCase, RankOp
from oracle.reference.context import CpMode, cp_split
from oracle.spec.definition import op

_ROW_SHAPES = (
    *((), (), (), (1,), (3,), (8,), (64,), (100,), (576,), (1025,), (4096,), (7168,)),
    *((1, 64), (2, 3), (3, 5), (4, 80), (8, 128), (2, 2, 16), (3, 1, 5), (2, 4, 64)),
)
_PROBES = ("rows", "bits")


@dataclass(frozen=True, kw_only=True)
class ShardCase(RankCase):
    """The whole is [tokens, *row_shape]."""

    tokens: int
    row_shape: tuple[int, ...] = ()
    probe: str = "rows"

    def validate(self) -> None:
        super().validate()
        self.validate_ranks()
        choose("probe", self.probe, _PROBES)
        require(len(self.row_shape) <= 7, "row_shape has more than 7 axes")
        for size in self.row_shape:
            require_range("an axis of row_shape", size, 1, MAX_ELEMENTS)
        elements = self.tokens * math.prod(self.row_shape)
        require_range("the number of elements", elements, 0, MAX_ELEMENTS)


@dataclass(frozen=True)
class Whole:
    case: ShardCase
    x: Tensor


class ShardOp(RankOp[ShardCase, Whole]):
    case_type = ShardCase
    many_rows = ("tokens",)

    @property
    def mode(self) -> CpMode:
        return cast(CpMode, self.options.cp_mode)

    @property
    def goals(self) -> Sequence[str]:
        return goals_past("tokens")

    def reached(self, case: ShardCase) -> set[str]:
        return set(goals_past("tokens", case.tokens))

    def facts(self) -> tuple[str, ...]:
        return ("row_shape", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return {"dtype": self.options.dtypes, "row_shape": _ROW_SHAPES, **super().axes()}

    def cost(self, config: Config) -> float:
        return max(math.prod(config["row_shape"]), 16)

    def generate(self, rng: Random, config: Config, size: Size) -> ShardCase:
        ranks, tokens = config["ranks"], draw_count(rng, size, 2 * self.cost(config))
        if size.edge is None and not size.extreme and chance(rng, 0.25):
            tokens = edgy(rng, 4 * ranks + 1, 1, [ranks])
        if tokens >= ranks and chance(rng, 0.35):
            step = rng.choice((ranks, 2 * ranks))
            tokens = max(tokens // step, 1) * step + rng.choice((0, 0, 1, -1))
        views = TOKEN_VIEWS if len(config["row_shape"]) > 1 else ("fused", "spaced")
        strided = ("x", "shards") if config["row_shape"] else ()
        return ShardCase(
            **config,
            seed=rng.randrange(2**31),
            views=self.draw_views(rng, dict.fromkeys(strided, views)),
            tokens=tokens,
            rank=self.draw_rank(rng, ranks) if self.kernel.names("rank") else 0,
            probe=rng.choice((*_PROBES, "bits", "bits")),
        )

    def activations(self, case: ShardCase) -> Mapping[str, Activation]:
        whole, shard = ((n, *case.row_shape) for n in (case.tokens, -(-case.tokens // case.ranks)))
        out = Activation(shard if "x" in self.arguments else whole, contiguous=True)
        found = {"x": Activation(whole), "shards": Activation(shard), "out": out}
        return found if case.row_shape else {}

    def with_more(self, case: ShardCase, tokens: int) -> ShardCase:
        return case.but(tokens=case.tokens + tokens)

    def fewer_tokens(self, case: ShardCase) -> Iterator[tuple[str, ShardCase]]:
        for tokens in fewer(case.tokens, 1, [case.ranks, 2 * case.ranks]):
            yield "tokens", case.but(tokens=tokens)
        for shape in sorted(set(_ROW_SHAPES), key=_bulk):
            if _bulk(shape) < _bulk(case.row_shape):
                yield "shape", case.but(row_shape=shape)

    def plainer(self, case: ShardCase) -> Iterator[ShardCase]:
        if case.probe != "rows":
            yield case.but(probe="rows")

    def describe(self, case: ShardCase) -> str:
        ranks = counted(case.ranks, "rank")
        ranks = f"rank {case.rank} of {case.ranks}" if self.kernel.names("rank") else ranks
        rows = f"{counted(case.tokens, 'token')} of shape {list(case.row_shape)}"
        return f"{rows}, {ranks}, {self.mode}, {case.dtype}, {self.values_in_words(case)}"

    def build(self, case: ShardCase) -> Whole:
        """The probe `rows` counts the tokens, so that a wrong row tells where it came from."""
        stream, dtype = Stream(case.seed), torch_dtype(case.dtype)
        shape = (case.tokens, *case.row_shape)
        if case.probe == "bits":
            return Whole(case, any_bits(stream, dtype, *shape))
        counts = (torch.arange(case.tokens) % 251 + 1) * (1 - 2 * (case.seed % 2))
        return Whole(case, counts.to(dtype).view(-1, *[1] * len(case.row_shape)).expand(shape))

    def expected(self, inputs: Whole) -> Tensor:
        return inputs.x

    def results(self, inputs: Whole) -> Sequence[Result]:
        return [Result("out", tuple(self.expected(inputs).shape), inputs.x.dtype)]

    def expectations(self, inputs: Whole) -> Expectations:
        return {"out": Exact(self.expected(inputs))}

    @abstractmethod
    def mistakes(self) -> Mapping[Explanation, WrongFormula]:
        """Common wrong ways to deal the tokens."""

    def misdealt(self, diagnosis: Diagnosis) -> Explanation | None:
        case = diagnosis.case.but(views={})
        wide = case.but(ranks=3, rank=int(self.kernel.names("rank")), probe="bits", tokens=24)
        cases = [case, wide, wide.but(ranks=4, tokens=40), wide.but(tokens=20)]
        return other_mode(diagnosis, cases) or reproduced(diagnosis, cases[:3], self.mistakes())


@op
class CpSplit(ShardOp):
    name = "cp_split"
    lacks = dict.fromkeys(("verify", "capture"), "it moves rows, whatever their values")
    arguments = ("x", "rank", "ranks", "out")

    def pack(self, inputs: Whole, memory: Memory) -> Mapping[str, Any]:
        return {"x": inputs.x, "rank": inputs.case.rank, "ranks": inputs.case.ranks}

    def expected(self, inputs: Whole) -> Tensor:
        return cp_split(inputs.x, inputs.case.rank, inputs.case.ranks, mode=self.mode)

    def mistakes(self) -> Mapping[Explanation, WrongFormula]:
        runs = Explanation("contiguous-shards", "Each rank gets one run of consecutive tokens.")
        return {runs: lambda whole: [whole.x.tensor_split(whole.case.ranks)[whole.case.rank]]}

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return investigate(self, violation, caller, stray_write, unwritten, self.misdealt)


@op
class CpGather(ShardOp):
    name = "cp_gather"
    lacks = dict.fromkeys(("verify", "capture"), "it moves rows, whatever their values")
    arguments = ("shards", "ranks", "out")

    def build(self, case: ShardCase) -> Whole:
        """Each shard has a buffer of its own, under a name of its own."""
        view = case.views.get("shards", "dense")
        views = {f"shards[{rank}]": view for rank in range(case.ranks)}
        return super().build(case.but(views=case.views | views))

    def pack(self, inputs: Whole, memory: Memory) -> Mapping[str, Any]:
        return {"shards": self.shards(inputs), "ranks": inputs.case.ranks}

    def shards(self, whole: Whole) -> list[Tensor]:
        ranks = whole.case.ranks
        return [cp_split(whole.x, rank, ranks, mode=self.mode) for rank in range(ranks)]

    def mistakes(self) -> Mapping[Explanation, WrongFormula]:
        joined = Explanation("contiguous-shards", "The shards are joined, and not reordered.")
        return {joined: lambda whole: [torch.cat(self.shards(whole))]}

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        """Without `investigate`, whose test of strides takes tensors and no list of them."""
        diagnosis = Diagnosis(self, violation, caller)
        return stray_write(diagnosis) or unwritten(diagnosis) or self.misdealt(diagnosis)


def _bulk(shape: tuple[int, ...]) -> tuple[int, int]:
    return len(shape), math.prod(shape)
