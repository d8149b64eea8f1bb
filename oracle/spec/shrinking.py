"""What a case of a defined op has and reaches, the smaller ones near it, and its words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from oracle.core.formats import as_float32
from oracle.core.op import Condition
from oracle.core.sizes import counted, fewer, goals_past, sublists
from oracle.spec.case import D
from oracle.spec.drawing import Drawing
from oracle.spec.magnitudes import narrower, sizes_in_words
from oracle.spec.signature import Value

Batch = Sequence[tuple[int, ...]]  # some numbers for each sequence or row
_SHOWN = 8  # members of a batch that are listed, or made smaller one by one


class Shrinking(Drawing[D]):
    unused_in_words = "the unused slots"

    @property
    def goals(self) -> Sequence[str]:
        most = {name: self.signature.axes[name].most or math.inf for name in self.free}
        return [goal for name in self.free for goal in goals_past(_noun(name), most[name])]

    def reached(self, case: D) -> set[str]:
        met = {goal for name in self.free for goal in goals_past(_noun(name), case.sizes[name])}
        return met | {x for x in self.features if self.signature.scalars.get(x, [()])[0]}

    def conditions(self, case: D) -> Iterator[Condition[D]]:
        for name, axis in self.signature.axes.items():
            if axis.batch and not case.value(name):
                one, cause = case.having(**{name: 1}), f"no_{self.field_of[name]}"
                yield Condition(cause, f"no {name}", one, "no_empty_sequences")
        for name in case.hazards:
            rest = case.but(hazards=tuple(each for each in case.hazards if each != name))
            yield Condition(name, self.definition.hazards[name].phrase, rest, name)
        if (self.signature.pools or self.definition.unused_parts) and case.unused in ("nan", "inf"):
            phrase = f"{'NaN' if case.unused == 'nan' else 'infinity'} in {self.unused_in_words}"
            yield Condition("stale_slots", phrase, case.but(unused="large"), "finite_unused_slots")
        if case.first_slot:
            phrase = "slots past element 2^31 of the pool"
            yield Condition("big_pool", phrase, case.but(first_slot=0), "small_pool")
        yield from super().conditions(case)
        for name in case.given:
            yield Condition(name, name, case.but(given=tuple(x for x in case.given if x != name)))
        for name, value in case.scalars.items():
            if name in self.features and _differ(value, usual := self.usual(name)):
                phrase = f"{'an' if name[0] in 'aeiou' else 'a'} {name} other than {_word(usual)}"
                yield Condition(name, phrase, case.having(**{name: usual}))

    def plainer(self, case: D) -> Iterator[D]:
        if case.probe != "normal":
            yield case.but(probe="normal")
        yield from (case.but(exponents=each) for each in narrower(case.exponents))
        probed = self.probed(case)
        if len(probed) > 1 and (case.probe, case.exponents) != ("normal", (0, 0)):
            yield from (case.but(plain=(*case.plain, name)) for name in probed)

    def probed(self, case: D) -> list[str]:
        """The tensors that take the case's probe and magnitudes."""
        return [name for name in self.probed_tensors if name not in case.plain]

    def resizable(self) -> list[str]:
        axes = self.signature.axes
        return [name for name in axes if not axes[name].values and not self.declared_sizes(name)]

    def _resized(self, case: D, name: str, count: int) -> D:
        other = case.having(**{name: count})
        return other.far() if case.first_slot else other

    def smaller(self, case: D) -> Iterator[tuple[str, D]]:
        for name in sorted(self.resizable(), key=lambda each: not self.signature.axes[each].batch):
            yield from ((name, self._resized(case, name, n)) for n in fewer(case.sizes[name]))

    def nearby(self, case: D) -> Iterator[tuple[str, D]]:
        for name in self.resizable():
            for count in (case.sizes[name] - 1, case.sizes[name] + 1):
                if count > 0:
                    yield size_in_words(name, count), self._resized(case, name, count)

    def sizes_in_words(self, case: D) -> list[str]:
        return [size_in_words(name, size) for name, size in case.sizes.items()]

    def describe(self, case: D) -> str:
        parts, scalars = self.sizes_in_words(case), case.scalars.items()
        parts += [f"{name} {_word(value)}" for name, value in scalars if value is not None]
        if any(shape.floating for shape in self.signature.tensors.values()):
            parts += [case.dtype, *sizes_in_words(case.exponents), self.values_in_words(case)]
        if case.plain and (case.probe, case.exponents) != ("normal", (0, 0)):
            parts[-1] += f" in {' and '.join(self.probed(case))}"
        return ", ".join(parts)


def smaller_batches(batch: Batch, members: Sequence[str]) -> Iterator[tuple[str, Batch]]:
    """Fewer entries, and then smaller numbers: in all entries at once, and in each alone.

    The first member is a length, which stays above 0: an empty entry is a hazard of its own.
    """
    yield from (("sequences", fewer_entries) for fewer_entries in sublists(batch))
    for m, member in enumerate(members):
        for most in fewer(max((each[m] for each in batch), default=0), int(not m)):
            yield member, [(*x[:m], min(x[m], most), *x[m + 1 :]) for x in batch]
        for s, x in enumerate(batch if 1 < len(batch) <= _SHOWN else ()):
            for less in fewer(x[m], int(not m)):
                yield f"{member} {s}", [*batch[:s], (*x[:m], less, *x[m + 1 :]), *batch[s + 1 :]]


def listed_in_words(batch: Batch, members: Sequence[str], noun: str) -> list[str]:
    """As in "lengths [3, 1]". Beyond the first, numbers that are all 0 are left out."""
    words = [counted(len(batch), noun)]
    for m, (member, numbers) in enumerate(zip(members, zip(*batch, strict=True), strict=False)):
        if len(batch) == 1:
            text = f"{member} {numbers[0]:,}"
        else:
            text = f"{member}s {list(numbers) if len(batch) <= _SHOWN else f'to {max(numbers):,}'}"
        words += [text] * (not m or any(numbers))
    return words


def size_in_words(name: str, size: int) -> str:
    """As in "3 rows" and "width 64"."""
    return counted(size, name[:-1], name) if _is_plural(name) else f"{name} {size:,}"


def _is_plural(name: str) -> bool:
    return len(name) > 3 and name.endswith("s") and not name.endswith(("ss", "ies", "ses", "is"))


def _noun(name: str) -> str:
    return name if _is_plural(name) else f"in {name}"


def _word(value: Value) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _differ(a: Value, b: Value) -> bool:
    floats = isinstance(a, float) and isinstance(b, float)
    return as_float32(a) != as_float32(b) if floats else a != b  # type: ignore[arg-type]
