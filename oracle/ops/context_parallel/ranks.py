"""What the ops of context parallelism share: ranks, and the hazards of dealing tokens to them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from oracle.core.caller import Caller
from oracle.core.case import Case, require_range
from oracle.core.op import Condition, Inputs, Law, Op
from oracle.core.sizes import fewer

MAX_RANKS = 1024
_RANKS = (1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 32, 33, 64)


@dataclass(frozen=True, kw_only=True)
class RankCase(Case):
    ranks: int
    rank: int = 0

    def validate_ranks(self) -> None:
        require_range("ranks", self.ranks, 1, MAX_RANKS)
        require_range("rank", self.rank, 0, self.ranks - 1)


K = TypeVar("K", bound=RankCase)


class RankOp(Op[K, Inputs]):
    judge_name = "exact"

    def facts(self) -> tuple[str, ...]:
        return ("tokens", "rank", "ranks", *super().facts())

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return {"ranks": _RANKS}

    def draw_rank(self, rng: Random, ranks: int) -> int:
        return rng.choice((0, ranks - 1, rng.randrange(ranks), rng.randrange(ranks)))

    def step(self, ranks: int) -> int:
        """Shards are even, and so are their blocks, when this divides the tokens."""
        return ranks * (2 if self.options.cp_mode == "zigzag" else 1)

    @abstractmethod
    def with_more(self, case: K, tokens: int) -> K:
        """The case with so many more tokens."""

    @abstractmethod
    def fewer_tokens(self, case: K) -> Iterator[tuple[str, K]]:
        """Smaller batches on the same ranks."""

    def evened(self, case: K) -> K:
        return self.with_more(case, -self.fact(case, "tokens") % self.step(case.ranks))

    def conditions(self, case: K) -> Iterator[Condition[K]]:
        tokens, step = self.fact(case, "tokens"), self.step(case.ranks)
        if tokens < case.ranks:
            name, phrase = (
                ("empty_shard", "an empty shard") if tokens else ("no_tokens", "no tokens")
            )
            yield Condition(name, phrase, self.with_more(case, step), "no_empty_sequences")
        if tokens % step:
            phrase = f"tokens that {step} does not divide"
            yield Condition("unequal_shards", phrase, self.evened(case), "even_shards")
        yield from super().conditions(case)

    def smaller(self, case: K) -> Iterator[tuple[str, K]]:
        """None gains a hazard: taking that out adds tokens, and shrinking would go in circles."""
        moves = list(self.fewer_tokens(case))
        for ranks in fewer(case.ranks):
            for rank in dict.fromkeys((min(case.rank, ranks - 1), case.rank % ranks)):
                other = case.but(ranks=ranks, rank=rank)
                moves += [("ranks", other), ("ranks", self.with_more(other, 1))]
        moves += [("rank", case.but(rank=rank)) for rank in fewer(case.rank, 0)]
        had, tokens = self._names(case), self.fact(case, "tokens")
        for name, other in moves:
            if "unequal_shards" not in had:
                other = self.evened(other)
            gains = (
                other.ranks < case.ranks or name == "rank" or self.fact(other, "tokens") < tokens
            )
            if (gains or name == "shape") and self._names(other) <= had:
                yield name, other

    def _names(self, case: K) -> set[str]:
        return {condition.name for condition in self.conditions(case)}

    def nearby(self, case: K) -> Iterator[tuple[str, K]]:
        yield "one more token", self.with_more(case, 1)
        if self.kernel.names("rank"):
            for rank in (case.rank - 1, case.rank + 1):
                yield f"rank {rank}", case.but(rank=rank)

    def laws(self) -> Sequence[Law]:
        return [Law("every rank", self._every_rank, 10)] if self.kernel.names("rank") else []

    def _every_rank(self, caller: Caller, case: K) -> None:
        """One process plays each rank in turn, from the case's own on."""
        for turn in range(min(case.ranks, 8)):
            other = case.but(rank=(case.rank + turn) % case.ranks)
            if not self.refusal(other):
                caller.call(self.build(other))
