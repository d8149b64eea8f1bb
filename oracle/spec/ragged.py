"""Ops whose rows belong to sequences of different lengths, as `oracle.offsets` declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.op import Condition
from oracle.core.sizes import Size, chance, counted, edgy, fewer
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.op import DefinedOp
from oracle.spec.shrinking import Batch, listed_in_words, size_in_words, smaller_batches


@dataclass(frozen=True, kw_only=True)
class RaggedCase(DefinedCase):
    segments: tuple[int, ...] = ()  # each sequence's rows. Without any, they are shared out evenly

    @property
    def lengths(self) -> list[int]:
        ragged, sizes = self.definition.signature.ragged, self.sizes
        each, spare = divmod(sizes[ragged.rows], sizes[ragged.seqs])
        return list(self.segments) or [each + (s < spare) for s in range(sizes[ragged.seqs])]

    @property
    def padding(self) -> int:
        """The rows past the last sequence."""
        return self.sizes[self.definition.signature.ragged.rows] - sum(self.lengths)

    @property
    def batch(self) -> Batch:
        """The numbers that describe each sequence. The first is its length."""
        return [(length,) for length in self.lengths]

    def with_batch(self, batch: Batch, padding: int | None = None) -> Self:
        ragged, lengths = self.definition.signature.ragged, tuple(each[0] for each in batch)
        rows = sum(lengths) + (self.padding if padding is None else padding)
        return self.having(**{ragged.seqs: len(batch), ragged.rows: rows}).but(segments=lengths)

    def having(self, **values: object) -> Self:
        ragged, other = self.definition.signature.ragged, super().having(**values)
        return other.but(segments=()) if values.keys() & {ragged.seqs, ragged.rows} else other

    def offsets(self) -> Tensor:
        return torch.tensor(list(accumulate(self.lengths, initial=0)))

    def validate(self) -> None:
        super().validate()
        ragged = self.definition.signature.ragged
        fits = len(self.segments) in (0, self.sizes[ragged.seqs])
        require(fits, f"segments needs one length for each of the {ragged.seqs}")
        require_range("the shortest of the segments", min(self.lengths), 0, 2**31)
        require_range(f"the padding of {ragged.rows}", self.padding, 0, ragged.padding)


R = TypeVar("R", bound=RaggedCase)


class RaggedOp(DefinedOp[R]):
    """A kernel that does not name the offsets gets one row for each sequence."""

    case_base: ClassVar[type[DefinedCase]] = RaggedCase
    members: ClassVar[Sequence[str]] = ("length",)  # the names of the numbers in a `batch`

    @property
    def is_ragged(self) -> bool:
        return self.kernel.names(self.signature.ragged.name)

    def draw_shape(self, rng: Random, case: R, size: Size) -> R:
        ragged, case = self.signature.ragged, super().draw_shape(rng, case, size)
        lengths = self.draw_lengths(rng, case.sizes[ragged.seqs], case.sizes[ragged.rows])
        padded = ragged.padding and self.is_ragged and chance(rng, 0.4)
        padding = edgy(rng, min(ragged.padding, 4 * size.tokens)) if padded else 0
        others = (0,) * (len(self.members) - 1)
        return case.with_batch([(length, *others) for length in lengths], padding)

    def draw_lengths(self, rng: Random, seqs: int, rows: int) -> list[int]:
        """Decodes, a few different lengths, or one of `rows` among short ones. Some are empty."""
        if not self.is_ragged or chance(rng, 0.08):
            return [1] * seqs
        longest = rng.choice((1, max(rows // seqs, 2), max(2 * rows // seqs, 3)))
        kinds = [edgy(rng, longest) for _ in range(rng.choice((1, 3, 8)))]
        empty = [0] * rng.choice((1, 1, 8)) if chance(rng, 0.3) else []
        lengths = rng.choices(kinds + empty, k=seqs)
        if sum(lengths) < rows and chance(rng, 0.9):
            lengths[rng.choice((0, -1, rng.randrange(seqs)))] = rows
        return lengths

    def fact(self, case: R, name: str) -> Any:
        ragged = name == self.signature.ragged.name
        return set(case.lengths) != {1} if ragged else super().fact(case, name)

    def conditions(self, case: R) -> Iterator[Condition[R]]:
        ones = [(1, *each[1:]) for each in case.batch]
        if 0 in case.segments:
            full = case.with_batch([(length or 1, *others) for length, *others in case.batch])
            yield Condition("empty_sequence", "an empty sequence", full, "no_empty_sequences")
        if case.padding:
            unpadded = case.with_batch(case.batch, 0)
            yield Condition("padding", "rows past the last sequence", unpadded, "no_padding_slots")
        yield from super().conditions(case)
        if set(case.segments) - {1}:
            phrase = "a sequence that has other than one row"
            yield Condition(self.signature.ragged.name, phrase, case.with_batch(ones))

    def waivers_needed(self, inputs: Tensors[R]) -> set[str]:
        ragged = self.signature.ragged
        offsets = inputs.tensors[ragged.name]
        needs = {
            "no_empty_sequences": not offsets.diff().all(),
            "no_padding_slots": offsets[-1] < inputs.case.sizes[ragged.rows],
            ragged.name: (offsets.diff() != 1).any(),
        }
        return super().waivers_needed(inputs) | {name for name in needs if needs[name]}

    def resizable(self) -> list[str]:
        ragged = self.signature.ragged
        return [name for name in super().resizable() if name not in (ragged.seqs, ragged.rows)]

    def smaller(self, case: R) -> Iterator[tuple[str, R]]:
        for move, batch in smaller_batches(case.batch, self.members):
            yield move, case.with_batch(batch)
        for padding in fewer(case.padding):
            yield "padding", case.with_batch(case.batch, padding)
        yield from super().smaller(case)

    def nearby(self, case: R) -> Iterator[tuple[str, R]]:
        (length, *others), *rest = case.batch
        for other in (length - 1, length + 1) if not rest and length else ():
            yield f"a length of {other:,}", case.with_batch([(other, *others)])
        yield from super().nearby(case)

    def sizes_in_words(self, case: R) -> list[str]:
        if not case.segments:
            return super().sizes_in_words(case)
        ragged = self.signature.ragged
        others = {x: n for x, n in case.sizes.items() if x not in (ragged.seqs, ragged.rows)}
        words = listed_in_words(case.batch, self.members, "sequence")
        words += [f"{counted(case.padding, 'row')} of padding"] * bool(case.padding)
        return words + [size_in_words(name, size) for name, size in others.items()]

    def adopted(self, arguments: Mapping[str, object]) -> Mapping[str, object]:
        """Only the offsets tell how many rows a result has, if no argument has that axis."""
        ragged, shapes = self.signature.ragged, self.signature.tensors.items()
        by_row = [name for name, shape in shapes if shape.dims[:1] == (ragged.rows,)]
        rows = next((len(self.given(arguments, x)) for x in by_row if x in arguments), None)
        if ragged.name not in arguments and rows is not None:
            dtype = self.signature.tensors[ragged.name].dtype("float32")
            return {**arguments, ragged.name: torch.arange(rows + 1, dtype=dtype)}
        offsets = self.given(arguments, ragged.name, 1)
        rises = len(offsets) > 1 and offsets[0] == 0 and (offsets.diff() >= 0).all()
        require(rises, f"{ragged.name} must start at 0 and never fall")
        last = int(offsets[-1])
        ends = rows is None or last == rows or (ragged.padding and last < rows)
        require(ends, f"{ragged.name} ends at {last:,}, and there are {rows} {ragged.rows}")
        return {ragged.rows: last, **arguments} if rows is None else arguments
