"""The `cp_query_lens` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import require, require_range
from oracle.core.expectations import Exact, Expectations
from oracle.core.explain import Diagnosis, investigate, stray_write
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Result
from oracle.core.paged.case import MAX_SEQUENCES
from oracle.core.paged.forms import int32, starts
from oracle.core.sizes import (
    Size,
    chance,
    counted,
    edgy,
    fewer,
    goals_past,
    sublists,
    token_count,
    utmost,
)
from oracle.core.violation import Violation
from oracle.ops.context_parallel.explain import reproduced
from oracle.ops.context_parallel.ranks import RankCase, RankOp
from oracle.reference.context import cp_query_lens
from oracle.spec.definition import op

RESULTS = ("counts", "indices")
_SHOWN = 8  # sequences that are listed, or shortened one by one


@dataclass(frozen=True, kw_only=True)
class LengthsCase(RankCase):
    dtype: str = "int32"
    query_lens: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return sum(self.query_lens)

    def validate(self) -> None:
        self.validate_ranks()
        require(self.dtype == "int32" and not self.views, "query_lens is a dense int32 tensor")
        require_range("the number of sequences", len(self.query_lens), 1, MAX_SEQUENCES)
        require_range("the shortest sequence", min(self.query_lens), 0, 2**30)
        require_range("the number of tokens", self.tokens, 0, 2**30)


@dataclass(frozen=True)
class Lengths:
    case: LengthsCase
    query_lens: Tensor


@op
class CpQueryLens(RankOp[LengthsCase, Lengths]):
    name = "cp_query_lens"
    lacks = dict.fromkeys(("verify", "capture", "bench"), "it is arithmetic on a few lengths")
    case_type = LengthsCase
    arguments = ("query_lens", "query_start", "rank", "ranks")
    extremes = ("tokens", "sequences")

    @property
    def goals(self) -> Sequence[str]:
        return [*goals_past("tokens"), *goals_past("sequences")]

    def reached(self, case: LengthsCase) -> set[str]:
        return {*goals_past("tokens", case.tokens), *goals_past("sequences", len(case.query_lens))}

    def validate(self) -> None:
        super().validate()
        complaint = "cp_query_lens is defined for round robin only: leave out `cp_mode`"
        require(self.options.cp_mode == "round_robin", complaint)

    def generate(self, rng: Random, config: Config, size: Size) -> LengthsCase:
        ranks = config["ranks"]
        if size.extreme == "sequences":
            count = utmost(rng, 2 * size.work if size.interpreted else size.work // 2000)
        else:
            count = token_count(rng, size._replace(extreme=None), 2000)
            count = min(count, rng.choice((3, 8, count))) if size.edge is None else count
        total = utmost(rng, size.work // 8) if size.extreme == "tokens" else 16 * size.tokens
        longest = max(min(rng.choice((1, ranks, 3 * ranks, total, total)), total // count), 2)
        kinds = [edgy(rng, longest, 1, [ranks]) for _ in range(min(count, rng.choice((2, 8, 64))))]
        lens = rng.choices(kinds + [0] * chance(rng, 0.3) * (1 + len(kinds) // 4), k=count)
        if size.extreme == "tokens":
            lens[rng.randrange(count)] += max(total - sum(lens), 0)
        case = LengthsCase(ranks=ranks, rank=self.draw_rank(rng, ranks), query_lens=tuple(lens))
        return self.evened(case) if chance(rng, 0.2) else case

    def twin(self, case: LengthsCase) -> LengthsCase:
        """As many sequences and tokens, cut elsewhere."""
        first, *others = case.query_lens
        if others and first > 1:
            first, others[0] = first - 1, others[0] + 1
        return case.but(query_lens=(*others, first))

    def with_more(self, case: LengthsCase, tokens: int) -> LengthsCase:
        lens = list(case.query_lens)
        lens[max((s for s, length in enumerate(lens) if length), default=0)] += tokens
        return case.but(query_lens=tuple(lens))

    def conditions(self, case: LengthsCase) -> Iterator[Condition[LengthsCase]]:
        if 0 in case.query_lens and case.tokens:
            full = case.but(query_lens=tuple(filter(None, case.query_lens)))
            yield Condition("empty_sequence", "a sequence of no tokens", full, "no_empty_sequences")
        for condition in super().conditions(case):
            if condition.name == "unequal_shards":  # an engine pads with a sequence of its own
                padded = case.but(query_lens=(*case.query_lens, -case.tokens % case.ranks))
                condition = replace(condition, without=padded)
            if condition.name == "no_tokens":
                full = case.but(query_lens=(case.ranks,))
                condition = replace(condition, without=full)
            yield condition

    def smaller(self, case: LengthsCase) -> Iterator[tuple[str, LengthsCase]]:
        """Also fewer ranks and shorter sequences at once: an even total ties the two together."""
        short = case.but(query_lens=tuple(min(length, 1) for length in case.query_lens))
        for ranks in fewer(case.ranks):
            yield "ranks", self.evened(short.but(ranks=ranks, rank=min(case.rank, ranks - 1)))
        yield from super().smaller(case)

    def fewer_tokens(self, case: LengthsCase) -> Iterator[tuple[str, LengthsCase]]:
        lens, ranks = case.query_lens, case.ranks
        for batch in sublists(lens):
            yield "shape", case.but(query_lens=tuple(batch))
        yield "all sequences", case.but(query_lens=tuple(min(n, 1) for n in lens))
        yield "all sequences", case.but(query_lens=tuple(n and (n - 1) % ranks + 1 for n in lens))
        for s in sorted(range(len(lens)), key=lambda s: -lens[s])[
            : _SHOWN if len(lens) < 99 else 1
        ]:
            for length in fewer(lens[s], 1, [ranks]):
                yield f"tokens of {s}", case.but(query_lens=(*lens[:s], length, *lens[s + 1 :]))

    def describe(self, case: LengthsCase) -> str:
        lens = case.query_lens
        batch = f"{counted(case.tokens, 'token')} in {counted(len(lens), 'sequence')}"
        batch = f"query_lens {list(lens)}" if len(lens) <= _SHOWN else batch
        return f"{batch}, rank {case.rank} of {case.ranks}"

    def build(self, case: LengthsCase) -> Lengths:
        return Lengths(case, int32(case.query_lens))

    def pack(self, inputs: Lengths, memory: Memory) -> Mapping[str, Any]:
        case = inputs.case
        return {
            "query_lens": inputs.query_lens,
            "query_start": lambda: starts(case.query_lens),
            "rank": case.rank,
            "ranks": case.ranks,
        }

    def expected(self, inputs: Lengths) -> dict[str, Tensor]:
        found = cp_query_lens(inputs.query_lens, inputs.case.rank, inputs.case.ranks)
        return {name: tensor.long() for name, tensor in zip(RESULTS, found, strict=True)}

    def results(self, inputs: Lengths) -> Sequence[Result]:
        expected = self.expected(inputs)
        return [Result(name, tuple(x.shape), torch.int64) for name, x in expected.items()]

    def expectations(self, inputs: Lengths) -> Expectations:
        return {name: Exact(values) for name, values in self.expected(inputs).items()}

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return investigate(self, violation, caller, stray_write, _miscounted)


def _miscounted(diagnosis: Diagnosis) -> Explanation | None:
    case = diagnosis.case
    other = case.but(query_lens=(5, 1, 9, 2, 1, 6), ranks=4, rank=1)
    restarted = Explanation("restarted-count", "Dealing starts again at rank 0 in each sequence.")
    kept = Explanation("kept-zeros", "Sequences that give this rank no token are not left out.")
    mistakes = {restarted: _restarted, kept: _with_zeros}
    return reproduced(diagnosis, [case, other, other.but(ranks=3, rank=2)], mistakes)


def _restarted(inputs: Lengths) -> list[Tensor]:
    counts = (inputs.query_lens + inputs.case.ranks - 1 - inputs.case.rank) // inputs.case.ranks
    return [counts[counts > 0], counts.nonzero()[:, 0]]


def _with_zeros(inputs: Lengths) -> list[Tensor]:
    lens = inputs.query_lens
    counts, indices = cp_query_lens(lens, inputs.case.rank, inputs.case.ranks)
    return [torch.zeros_like(lens).index_copy(0, indices.long(), counts), torch.arange(len(lens))]
