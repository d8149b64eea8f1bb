"""The `top_k` op: the indices of each row's k largest candidates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oracle.core.memory import Memory
from oracle.core.op import Condition, Config
from oracle.core.picks import MAY, MUST, Picks
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.core.stream import Stream
from oracle.ops.selection.explain import wrong_picks
from oracle.ops.selection.scores import PROBES
from oracle.ops.selection.spans import MOST_LENGTH, MOST_ROWS, SpansCase, draw_batch
from oracle.reference import selection
from oracle.spec.case import Tensors
from oracle.spec.definition import op
from oracle.spec.keywords import Axis
from oracle.spec.op import DefinedOp
from oracle.spec.shrinking import listed_in_words, size_in_words, smaller_batches

if TYPE_CHECKING:
    from jaxtyping import Float, Int32

# Those of models, and odd ones beside powers of two.
KS = (
    *(512,) * 5,
    *(2048,) * 6,
    *(1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 50, 64, 100, 128, 129),
    *(255, 256, 511, 513, 1000, 1024, 1025, 2047, 2049, 3000, 4096, 4097, 8191, 8192),
)
_MEMBERS = ("length", "start")
_LONG = "over 2^19 candidates"


@op(
    rows=Axis(batch=True, most=MOST_ROWS),
    columns=Axis(most=MOST_LENGTH),
    k=Axis(usual=KS, most=max(KS)),
)
def top_k(
    scores: Float[Tensor, "rows columns"],
    lengths: Int32[Tensor, " rows"],
    k: int,
    row_starts: Int32[Tensor, " rows"] | None = None,
    ties: str = "any",
) -> Int32[Tensor, "rows k"]:
    return selection.top_k(scores, lengths, k, row_starts, ties="first" if ties == "any" else ties)


for _probe in PROBES:
    top_k.probe(_probe)


@top_k.prepare
def spans(case: SpansCase, columns: int) -> dict[str, Tensor]:
    """It names `columns`, so that those of a recorded call are never sliced."""
    return {"lengths": case.lengths, "row_starts": case.row_starts}


@top_k.prepare
def best_at_an_end(
    scores: Tensor, case: SpansCase, rows: int, columns: int, random: Stream
) -> dict[str, Tensor]:
    """In some rows the last candidate or the first must be taken, however long the row is."""
    end = random.integers(5, rows)
    column = case.row_starts + (case.lengths - 1) * (end > 0)
    chosen = (end < 3).nonzero()[:, 0]
    scores[chosen, column[chosen].clamp(0, columns - 1)] = scores.amax(1)[chosen]
    return {"scores": scores}


@top_k.unused
def other_columns(lengths: Tensor, row_starts: Tensor | None, columns: int) -> dict[str, Tensor]:
    starts = torch.zeros_like(lengths) if row_starts is None else row_starts
    column = torch.arange(columns, dtype=torch.int32)
    return {"scores": (column < starts[:, None]) | (column >= (starts + lengths)[:, None])}


@top_k.bound
def as_a_set(
    scores: Tensor, lengths: Tensor, row_starts: Tensor | None, ties: str, exact: Tensor
) -> Picks:
    """Under `ties="any"`, a score that equals the last one taken may stand in for it."""
    found = selection.candidates(scores, lengths, row_starts)
    row, place = (exact >= 0).nonzero().T
    grades = torch.zeros(found.shape, dtype=torch.int8)
    grades[row, exact[row, place].long()] = MUST
    if ties == "any":
        last = found.masked_fill(grades != MUST, math.inf).amin(1, keepdim=True)
        grades.masked_fill_(found == last, MAY)
    return Picks(exact, grades, found)


top_k.explains(wrong_picks)


@top_k.extend
class TopK(DefinedOp[SpansCase]):
    case_base = SpansCase
    judge_name = "exact"
    usual_dtypes = ("float32",)
    unused_in_words = "the columns that are no candidates"

    def cost(self, config: Config) -> float:
        """Long rows are wanted with every k, and not with the smallest."""
        return 1

    def draw_shape(self, rng: Random, case: SpansCase, size: Size) -> SpansCase:
        shifted = self.kernel.names("row_starts") and chance(rng, 0.7)
        batch = draw_batch(rng, case.sizes["k"], size, shifted)
        spare = edgy(rng, rng.choice((3, 70))) if chance(rng, 0.5) else 0
        return case.but(given=("row_starts",) * shifted).with_batch(batch, spare)

    def draw_values(self, rng: Random, case: SpansCase) -> SpansCase:
        drawn = super().draw_values(rng, case).but(given=case.given)
        if drawn.probe not in self.definition.probes and chance(rng, 0.4):
            drawn = drawn.but(probe=rng.choice(("crowded", "crowded", "tied")))
        return drawn.but(exponents=(0, 0)) if drawn.probe in self.definition.probes else drawn

    def twin(self, case: SpansCase) -> SpansCase:
        """Other lengths too, as a captured graph gets them."""
        batch = [(length - length // 3, start) for length, start in reversed(case.batch)]
        return super().twin(case).but(spans=tuple(batch))

    def pack(self, inputs: Tensors[SpansCase], memory: Memory) -> Mapping[str, Any]:
        """A kernel that names `row_starts` always gets a tensor."""
        starts = inputs.tensors.get("row_starts", torch.zeros_like(inputs.tensors["lengths"]))
        return {**super().pack(inputs, memory), "row_starts": starts}

    @property
    def goals(self) -> Sequence[str]:
        return [*super().goals, _LONG]

    def reached(self, case: SpansCase) -> set[str]:
        longest = max((length for length, _ in case.batch), default=0)
        return super().reached(case.having(columns=longest)) | {*[_LONG] * (longest > 2**19)}

    def conditions(self, case: SpansCase) -> Iterator[Condition[SpansCase]]:
        if not all(length for length, _ in case.batch):
            full = case.with_batch([(n or 1, start) for n, start in case.batch], case.spare)
            yield Condition("empty_row", "a row of no candidates", full, "no_empty_sequences")
        yield from super().conditions(case)

    def waivers_needed(self, inputs: Tensors[SpansCase]) -> set[str]:
        return set() if inputs.tensors["lengths"].all() else {"no_empty_sequences"}

    def smaller(self, case: SpansCase) -> Iterator[tuple[str, SpansCase]]:
        """A smaller k is also tried with as many candidates left over as before."""
        batch, spare, k = case.batch, case.spare, case.sizes["k"]
        for move, smaller in smaller_batches(batch, _MEMBERS):
            yield move, case.with_batch(smaller, spare)
        for less in fewer(k):
            shorter = [(max(n - (k - less), min(n, 1)), start) for n, start in batch]
            yield "k", case.having(k=less).with_batch(shorter, spare)
            yield "k", case.having(k=less)
        yield from (("columns", case.with_batch(batch, less)) for less in fewer(spare, 0))

    def nearby(self, case: SpansCase) -> Iterator[tuple[str, SpansCase]]:
        for length, start in case.batch if len(case.spans) == 1 else ():
            for n in (length - 1, length + 1) if length else ():
                yield f"a length of {n:,}", case.with_batch([(n, start)], case.spare)
        for k in filter(None, (case.sizes["k"] - 1, case.sizes["k"] + 1)):
            yield f"k {k:,}", case.having(k=k)

    def sizes_in_words(self, case: SpansCase) -> list[str]:
        if not case.spans:
            return super().sizes_in_words(case)
        others = [size_in_words(name, case.sizes[name]) for name in ("columns", "k")]
        return listed_in_words(case.batch, _MEMBERS, "row") + others
