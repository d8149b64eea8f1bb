"""Spans, such as images: the tokens of one see each other in both directions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from random import Random

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.op import Condition, Config
from oracle.core.paged.case import Lengths, P, PagedCase
from oracle.core.sizes import chance, counted, edgy, fewer, sublists
from oracle.declare import UsageError
from oracle.ops.attention.masks.mask import TILES, Mask, Packing, Rule, Viewpoint, later_tokens_cut
from oracle.reference.masks import same_span

Span = tuple[int, int]  # its first and last positions. It is unused if first >= last
Row = tuple[Span, ...]  # one sequence's
UNUSED = (0, 0)
MAX_SPANS = 4096  # of a sequence
_LONGEST = 4096  # that is drawn
_FEW = 4  # spans that are shortened one by one, or listed in words


@dataclass(frozen=True)
class Spans(Mask):
    """A query also sees the keys of its own span, unless the window `cuts` them."""

    rows: tuple[Row, ...] | None = field(compare=False)  # of every sequence
    own: Row  # of the sequence at hand
    window: int | None
    cuts: bool

    name = "spans"
    switches = ("window_cuts_spans",)
    # Without the causal rule they add nothing, and engines disagree on ALiBi for later keys.
    excludes = ("alibi_slopes",)

    @property
    def irregular(self) -> bool:
        return self.rows is not None

    def opens(self, position: Tensor, key: Tensor) -> Tensor | bool:
        if not (used := _used(self.own)):
            return False
        shown = same_span(position, key, torch.tensor(used, device=key.device))
        return shown & (position - key < self.window) if self.cuts and self.window else shown

    def widened(self, seen: range, queries: range, keys: int) -> range:
        start, stop = seen.start, seen.stop
        for first, last in _used(self.own):
            if first < queries.stop and last >= queries.start:
                start = start if self.cuts else min(start, max(first, 0))
                stop = max(stop, min(last + 1, keys))
        return range(start, stop)

    def arguments(self, case: PagedCase, packing: Packing) -> dict[str, object]:
        def spans() -> Tensor | None:
            if self.rows is None:
                return None
            padding = [[UNUSED] * len(self.rows[0])] * packing.padding_seqs
            rows = [*self.rows, *padding]
            return torch.tensor(rows, dtype=torch.int32).view(len(rows), len(rows[0]), 2)

        return {"spans": spans, "window_cuts_spans": self.cuts}

    def read(self, case: P, given: Mapping[str, object]) -> P:
        if (spans := given.get("spans")) is None:
            return case
        if not isinstance(spans, Tensor) or spans.shape[2:] != (2,) or spans.is_floating_point():
            raise UsageError("spans must be a tensor of integers, [seqs, n, 2]")
        rows = tuple(tuple(map(tuple, row)) for row in spans[: len(case.seq_lens)].tolist())
        return case.but(spans=rows, window_cuts_spans=bool(given.get("window_cuts_spans")))

    def validate(self, case: PagedCase) -> None:
        if self.rows is None:
            return
        require(len(self.rows) == len(case.seq_lens), "spans needs a row for each sequence")
        require(len({*map(len, self.rows)}) == 1, "every row of spans needs the same length")
        require_range("the number of spans", len(self.rows[0]), 0, MAX_SPANS)
        for position in {end for row in set(self.rows) for span in row for end in span}:
            require_range("an end of a span", position, -(2**31), 2**31 - 1)

    def refusal(self) -> str | None:
        pairs = (pair for row in set(self.rows or ()) for pair in pairwise(sorted(_used(row))))
        return "the case's spans overlap" if any(a[1] >= b[0] for a, b in pairs) else None

    @classmethod
    def allows(cls, config: Config) -> bool:
        idle = config.get("window_cuts_spans") and not config.get("window")
        causal = config.get("causal", True) or not config.get("spans")
        return super().allows(config) and causal and not idle

    def draw(self, rng: Random, case: P, config: Config) -> P:
        if not config.get("spans"):
            return case
        width, tidy = rng.choice((1, 1, 2, 2, 3, 4, 5, 8)), chance(rng, 0.7)
        # A large batch repeats a few sequences, which makes it cheap to judge.
        kinds = [
            (*pair, s % 2 if len(case.lengths) > 16 else s) for s, pair in enumerate(case.lengths)
        ]
        drawn = {x: self._row(rng, *x[:2], width, tidy) for x in dict.fromkeys(kinds)}
        rows = tuple(drawn[kind] for kind in kinds)
        return case.but(spans=rows, window_cuts_spans=bool(config.get("window_cuts_spans")))

    def _row(self, rng: Random, new: int, total: int, width: int, tidy: bool) -> Row:
        """Most spans hold a query. Each stops short of those before it, so many are adjacent."""
        used: list[Span] = []
        for _ in range(rng.choice((0, 1, *[width] * 5, rng.randint(1, width))) if total else 0):
            past = total - max(new, 1)
            at = rng.choice(
                (past, total - 1, rng.randrange(total), *rng.choices(range(past, total), k=4))
            )
            first, last = self._around(rng, at, past, total, total // width if used else total)
            first = max([first, 0, *(b + 1 for a, b in used if a <= at)])
            last = min([last, first + _LONGEST - 1, *(a - 1 for a, b in used if b >= at)])
            used += [(first, last)] if first < last else []
        if tidy:
            return _tidied(used, width)
        at = rng.randrange(total + 1)
        row = used + rng.choices((UNUSED, UNUSED, (at, at), (total, at)), k=width - len(used))
        return tuple(rng.sample(row, width))

    def _around(self, rng: Random, at: int, past: int, total: int, room: int) -> Span:
        """A span that holds a position, and mostly ends beside an edge of some other kind."""
        tile, side = rng.choice(TILES[:4]), rng.choice((-1, 0, 0, 1))
        back, ahead = (edgy(rng, min(room, _LONGEST // 2)) for _ in range(2))
        firsts = [at, at - back, at - back, at - at % tile + side, past + side, 0]
        firsts += [at - self.window + side, at - self.window - back] * 2 if self.window else []
        lasts = [at, at + 1, at + ahead, at + ahead, at + -at % tile - 1 + side, total - 1 + side]
        first = max(min(rng.choice(firsts), at), at + 2 - _LONGEST)
        return first, max(rng.choice((*lasts, total + ahead)), at)

    def moved(self, case: P) -> P:
        rows = self.rows and tuple(_shifted(row, 1) for row in self.rows)
        return case.but(spans=rows)

    def alone(self, case: P, table: Tensor | None) -> P:
        return case.but(spans=self.rows and (self.own,))

    def without(self, case: P) -> P:
        return case.but(spans=None)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if self.rows is None:
            return
        yield Condition("spans", "spans", self.without(case))
        if self.cuts:
            uncut = case.but(window_cuts_spans=False)
            yield Condition("window_cuts_spans", "a window that cuts the spans", uncut)
        tidy = {row: _tidied(_used(row), len(row)) for row in set(self.rows)}
        if any(row != other for row, other in tidy.items()):
            phrase = "spans out of order, or unused ones that are not last and (0, 0)"
            yield Condition("untidy_spans", phrase, case.but(spans=tuple(map(tidy.get, self.rows))))

    def smaller(self, case: P) -> Iterator[tuple[str, P]]:
        if not (rows := self.rows):
            return
        for kept in sublists(range(len(rows))):  # sequences of one length differ in their spans
            fewer_sequences = case.with_lengths(case.lengths[s] for s in kept)
            if (
                other := fewer_sequences.but(spans=tuple(rows[s] for s in kept))
            ) != fewer_sequences:
                yield "sequences", other
        for columns in sublists(range(len(rows[0]))):
            yield "spans", case.but(spans=tuple(tuple(row[i] for i in columns) for row in rows))
        places = [(s, i) for s, row in enumerate(rows) for i, (a, b) in enumerate(row) if a < b]
        for s, i in places[:_FEW]:
            for span in _shorter(*rows[s][i]):
                row = (*rows[s][:i], span, *rows[s][i + 1 :])
                yield f"span {i} of {s}", case.but(spans=(*rows[:s], row, *rows[s + 1 :]))
        yield from later_tokens_cut(case)

    def words(self) -> list[str]:
        if self.rows is None:
            return []
        spans = [f"{first}..{last}" for row in self.rows for first, last in _used(row)]
        listed = f"span{'s' * (len(spans) > 1)} {' and '.join(spans)}"
        words = listed if 0 < len(spans) <= _FEW else counted(len(spans), "span")
        return [words + " cut by the window" * self.cuts]

    def varied(self, case: P, step: int) -> P:
        """One wider span for each sequence, more queries round it, and then in the row's front."""
        if self.rows is None:
            return case
        rows = []
        for row in self.rows:
            last = max(_used(row), default=None)
            kept = [(max(a - 3, 0), b + 3) if (a, b) == last else UNUSED for a, b in row]
            rows.append(_tidied(_used(kept), len(row)) if step else tuple(kept))
        if step or case.max_query_len > 1:
            case = case.with_lengths((min(new + 6, n + 3), n + 3) for new, n in case.lengths)
        return case.but(spans=tuple(rows))

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        if self.rows is None:
            return
        yield "ignored-spans", "The spans are ignored.", _under(lambda own, x: ())
        if self.window and self.cuts:
            yield "ignored-window-cuts-spans", "The window does not cut the spans.", _cut(on=False)
        elif self.window:
            yield "misordered-spans", "The window cuts the spans, and should not.", _cut(on=True)
        for cause, sentence, first, last in (
            ("missed-key", "A span's last position is left out of it.", 0, -1),
            ("missed-key", "A span's first position is left out of it.", 1, 0),
            ("extra-key", "A span ends one position late.", 0, 1),
            ("extra-key", "A span begins one position early.", -1, 0),
        ):
            yield cause, sentence, _resized(first, last)
        for sentence, row in _MISREAD.items():
            yield "misordered-spans", sentence, _under(row)
        yield from _other_keys(self.window)


def carried(rows: Sequence[Row], old: Sequence[Lengths], new: Sequence[Lengths]) -> tuple[Row, ...]:
    """The spans of a batch whose lengths have changed, each kept beside its queries.

    A sequence takes those of one that had its lengths, or else its place, or else the most keys.
    """
    by_lengths = defaultdict(list)
    for s in reversed(range(len(old))):
        by_lengths[old[s]].append(s)
    longest, found = max(range(len(old)), key=lambda s: old[s][1]), []
    for s, (queries, total) in enumerate(new):
        alike, in_place = by_lengths[queries, total], len(old) == len(new)
        if not (in_place and old[s] == new[s]):
            s = alike.pop() if alike else s if in_place else longest
        same_start = total - queries == old[s][1] - old[s][0]
        found.append(rows[s] if same_start else _shifted(rows[s], total - old[s][1]))
    return tuple(found)


def _used(row: Sequence[Span]) -> list[Span]:
    return [(first, last) for first, last in row if first < last]


def _tidied(used: Sequence[Span], width: int) -> Row:
    return (*sorted(used), *[UNUSED] * (width - len(used)))


def _shifted(row: Row, step: int) -> Row:
    return tuple((max(a + step, 0), max(b + step, 0)) if a < b else (a, b) for a, b in row)


def _shorter(first: int, last: int) -> Iterator[Span]:
    yield UNUSED
    for length in fewer(last - first):
        yield from ((first, first + length), (last - length, last))


_MISREAD: dict[str, Callable[[Spans, Viewpoint], Sequence[Span]]] = {
    "The later spans of a row are not read.": lambda own, x: own.own[:1],
    "Only a sequence's last span counts.": lambda own, x: _used(own.own)[-1:],
    "Every sequence has the first one's spans.": lambda own, x: own.rows[0] if own.rows else (),
    "The spans are counted from the first new token.": lambda own, x: _shifted(own.own, x.past),
}


def _under(row: Callable[[Spans, Viewpoint], Sequence[Span]]) -> Rule:
    return lambda x: x.seen_under(replace(own := x.own(Spans), own=tuple(row(own, x))))


def _resized(first: int, last: int) -> Rule:
    return _under(lambda own, x: [(a + first, b + last) for a, b in _used(own.own)])


def _cut(*, on: bool) -> Rule:
    return lambda x: x.seen_under(replace(x.own(Spans), cuts=on))


def _other_keys(window: int | None) -> Iterator[tuple[str, str, Rule]]:
    """Mistakes in which keys of a span are looked at, and in which queries may see them."""

    def of_every_span(x: Viewpoint) -> Tensor:
        own = x.own(Spans)
        inside = same_span(x.key, x.key, torch.tensor(own.own).view(-1, 2))
        return inside & (x.position - x.key < own.window) if own.cuts and own.window else inside

    def from_any_span(x: Viewpoint) -> Tensor:
        return x.seen | (of_every_span(x) & of_every_span(x)[x.position])

    def within_tile(size: int) -> Rule:
        return lambda x: x.seen & (x.key < x.position - x.position % size + size)

    def within_window(x: Viewpoint) -> Tensor:
        return x.seen & (x.key - x.position < (x.own(Spans).window or x.keys))

    yield "extra-key", "A query in one span sees the keys of the others.", from_any_span
    yield "extra-key", "Every query sees every span.", lambda x: x.seen | of_every_span(x)
    sentence = "A span's keys past the end of the query's own tile are not attended."
    yield from (("missed-key", sentence, within_tile(size)) for size in TILES)
    if window:
        yield "missed-key", "The window also hides the later keys of a span.", within_window
