"""Attention in chunks: a query sees its own chunk up to itself, and `lookback` chunks before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random

from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.op import Condition, Config
from oracle.core.paged.case import P, PagedCase
from oracle.core.paged.forms import number
from oracle.core.sizes import edgy, fewer
from oracle.ops.attention.masks.mask import (
    HIDDEN_FILLS,
    Mask,
    Packing,
    Position,
    Rule,
    Viewpoint,
    later_tokens_cut,
    units,
)
from oracle.reference.masks import near_chunk

_LARGEST = 8192  # that is drawn


@dataclass(frozen=True)
class Chunks(Mask):
    size: int | None
    lookback: int = 0
    causal: bool = True

    name = "chunk_size"
    switches = ("lookback",)
    excludes = ("window", "spans")

    @property
    def irregular(self) -> bool:
        return self.size is not None

    def sees(self, position: Tensor, key: Tensor) -> Tensor | bool:
        return not self.size or near_chunk(position, key, self.size, self.lookback)

    def oldest(self, position: Position) -> Position:
        return (position // self.size - self.lookback) * self.size if self.size else 0 * position

    def arguments(self, case: PagedCase, packing: Packing) -> dict[str, object]:
        return {"chunk_size": self.size, "lookback": self.lookback}

    def read(self, case: P, given: Mapping[str, object]) -> P:
        if "chunk_size" not in given:
            return case
        return case.but(**{x: int(number(given, x, 0)) for x in ("chunk_size", "lookback")})

    def validate(self, case: PagedCase) -> None:
        if self.size is not None:
            require_range("chunk_size", self.size, 1, 2**31 - 1)
            require_range("lookback", self.lookback, 0, 2**31 // self.size)
            require(self.causal, "chunk_size cannot be used with causal=False")

    @classmethod
    def allows(cls, config: Config) -> bool:
        causal = config.get("causal", True) or not config.get("chunk_size")
        return super().allows(config) and causal

    def draw(self, rng: Random, case: P, config: Config) -> P:
        """Mostly a size that hides keys of some sequence, and often has an edge beside a query."""
        if not config.get("chunk_size"):
            return case
        lookback = rng.choice((1, 1, 2, 3)) if config.get("lookback") else 0
        new, total = rng.choice([pair for pair in case.lengths if all(pair)])
        most = min(max((total - 1) // (lookback + 1), 1), _LARGEST)
        edge = rng.choice((total - 1, total - new, rng.randrange(total - new, total)))
        choices = (
            *(edgy(rng, most, 1, [case.page_size]) for _ in range(4)),
            *[(edge + rng.choice((0, 1))) // (lookback + rng.choice((1, 1, 2)))] * 2,
            1 << most.bit_length() >> 1,
            most,
            rng.choice((1, 2, 3, 1024, _LARGEST)),
        )
        size = min(max(rng.choice(choices), 1), _LARGEST)
        return case.but(chunk_size=size, lookback=lookback, outside_window=rng.choice(HIDDEN_FILLS))

    def steps(self) -> list[int]:
        return [self.size, self.size * (self.lookback + 1)] if self.size else []

    def without(self, case: P) -> P:
        return case.but(chunk_size=None)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if self.size:
            yield Condition("chunk_size", "chunks", self.without(case))
        if self.lookback:
            yield Condition("lookback", "a lookback", case.but(lookback=0))

    def smaller(self, case: P) -> Iterator[tuple[str, P]]:
        if not (old := self.size):
            return
        for size in fewer(old, 1, [case.page_size]):
            yield "chunk_size", case.but(chunk_size=size)
            # Keep each last token in the chunk of the same number.
            totals = [
                n and (n - 1) // old * size + min((n - 1) % old + 1, size) for n in case.seq_lens
            ]
            lengths = [
                (min(new, n or new), n) for new, n in zip(case.query_lens, totals, strict=True)
            ]
            yield "chunk_size", case.but(chunk_size=size).with_lengths(lengths)
        yield from (("lookback", case.but(lookback=n)) for n in range(1, min(self.lookback, 4)))
        yield from later_tokens_cut(case)

    def nearby(self, case: P) -> Iterator[tuple[str, P]]:
        sizes = (self.size - 1, self.size + 1) if self.size else ()
        return ((f"chunks of {size}", case.but(chunk_size=size)) for size in sizes if size)

    def words(self) -> list[str]:
        back = f" with lookback {self.lookback}" if self.lookback else ""
        return [f"chunks of {self.size}{back}"] if self.size else []

    def varied(self, case: P, step: int) -> P:
        return case.but(chunk_size=self.size and self.size + 1 + step)

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        def rounded(unit: int | None, *, down: bool) -> Rule:
            if down:
                return _begins(lambda x, own, edge: edge - edge % (unit or x.page_size))
            return _begins(lambda x, own, edge: edge + -edge % (unit or x.page_size))

        if not self.size:
            return
        for (cause, sentence), first in _MISTAKES.items():
            if self.lookback or cause != "ignored-lookback":
                yield cause, sentence, _begins(first)
        for name, unit in units().items():
            sentence = f"The whole {name} in which the oldest chunk begins is attended."
            yield "extra-key", sentence, rounded(unit, down=True)
            sentence = f"The {name} in which the oldest chunk begins is not attended."
            yield "missed-key", sentence, rounded(unit, down=False)


First = Callable[[Viewpoint, Chunks, int], int]  # the first key that is seen, from the right one
_MISTAKES: dict[tuple[str, str], First] = {
    ("ignored-chunk-size", "The chunks are ignored."): lambda x, own, edge: 0,
    ("ignored-lookback", "The lookback is ignored."): lambda x, own, edge: Chunks(own.size).oldest(
        x.position
    ),
    ("extra-key", "The key before the oldest chunk is attended."): lambda x, own, edge: edge - 1,
    ("missed-key", "The oldest chunk's first key is not attended."): lambda x, own, edge: edge + 1,
    ("extra-key", "The lookback is one chunk too long."): lambda x, own, edge: (
        edge - (own.size or 0)
    ),
    (
        "extra-key",
        "Every query has the chunks of the sequence's first query.",
    ): lambda x, own, edge: own.oldest(x.past),
    (
        "missed-key",
        "Every query has the chunks of the sequence's last query.",
    ): lambda x, own, edge: own.oldest(x.keys - 1),
    ("misordered-chunks", "The chunks are taken for a sliding window."): lambda x, own, edge: (
        x.position + 1 - (own.size or 0) * (own.lookback + 1)
    ),
    (
        "misordered-chunks",
        "The chunks are counted from the first new token.",
    ): lambda x, own, edge: x.past + own.oldest(x.position - x.past),
    ("misordered-chunks", "A chunk's last query is put in the next chunk."): lambda x, own, edge: (
        own.oldest(x.position + 1)
    ),
}


def _begins(first: First) -> Rule:
    def rule(x: Viewpoint) -> Tensor:
        own = x.own(Chunks)
        return x.seen_under(Chunks(None)) & (x.key >= first(x, own, own.oldest(x.position)))

    return rule
