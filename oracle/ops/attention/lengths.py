"""The sequences of a batch: how many, how long, and how much of each is new."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from oracle.core.aim import Aim
from oracle.core.op import Config
from oracle.core.paged.case import Lengths
from oracle.core.sizes import Size, chance, edgy, utmost

PALETTE = 8  # a large batch has this many distinct lengths, which makes it cheap to judge
_SEQUENCE_COST = 8_000
_AIMED = 3  # times the allowance, for a short length that is aimed at
_PACKED = {False: 4, True: 10}  # the same for a batch of many, and for an interpreted one
_SHORT = 72  # keys: a tile, after a short prefix
_KINDS = ("decode", "prefill", "chunk", "few")


@dataclass(frozen=True)
class Batcher:
    """Draws lengths that fit the size. Without `ragged`, each sequence has one query."""

    rng: Random
    config: Config
    size: Size
    ragged: bool

    @property
    def page(self) -> int:
        return self.config["page_size"]

    def cost(self, new: int, total: int) -> float:
        """What one sequence costs to build, run and judge, in the units of `Size.work`."""
        (q_heads, kv_heads), head = self.config["heads"], self.config["head_size"]
        if self.size.interpreted:
            return q_heads * (2 + new) / 3 * (1 + total // 32)
        cached = total * head * (2 * kv_heads + q_heads / 2) + self.page * kv_heads * head / 2
        return _SEQUENCE_COST + cached + new * q_heads * (4 * head + total * (5 + head / 32))

    def draw(self) -> list[Lengths]:
        if self.size.edge is not None:
            return self._boundary(self.size.edge)
        if self.size.extreme == "sequences":
            return self._many()
        if isinstance(self.rng, Aim) and self.rng.count:
            return self._aimed(self.rng)
        if self.size.extreme:
            return self._long(prefill=self.size.extreme == "queries" and self.ragged)
        crowd = edgy(self.rng, max(self.size.tokens // 32, 20))
        count = self.rng.choice((1, 1, 1, 2, 2, 3, 3, 4, edgy(self.rng, 9), crowd))
        return self._batch(min(count, self._room(1, 1) + 1), self.size.tokens)

    def alike(self, new: int) -> list[Lengths]:
        """A batch in which every sequence has this many queries. It must not be `ragged`."""
        work = int(self.size.work * self.cost(1, 256) / self.cost(new, 256))
        totals = [total for _, total in replace(self, size=self.size._replace(work=work)).draw()]
        step = self.rng.choice((0, 0, new - 1, new))  # so an edge is at either end of the queries
        return [(new, max(total + step, new)) for total in totals]

    def _boundary(self, index: int) -> list[Lengths]:
        edge = (self.page, 2 * self.page, 32, 64, 128, 256, 512)[(index - 2) // 2 % 7]
        totals = [2 + index] if index < 2 else [edge, edge + 1, max(edge - 1, 1)]
        mixed = self.ragged and index % 2 == 1
        news = (1, 2, 17) if mixed else (1, 1, 1)
        lengths = [(min(new, total), total) for new, total in zip(news[::-1], totals, strict=False)]
        # Drafts that lie across the edge: some of them see no key past it.
        return lengths + [(4, edge + 1)] * (mixed and index > 2 and edge > 2)

    def _aimed(self, aim: Aim) -> list[Lengths]:
        """The count is that of the longest sequence's queries, or of its keys."""
        rng, prefill = self.rng, self.size.extreme == "queries" and self.ragged
        prefix = rng.choice((0, 0, rng.randint(1, 8)))

        def sequence(count: int) -> Lengths:
            return (count, count + prefix) if prefill else (1, count)

        if aim.beside and (prefill or self.size.extreme == "context"):
            return self._packed(list(map(sequence, dict.fromkeys(aim.beside))))
        work = self.size.work * (_AIMED if self.size.tokens < 1000 else 1)
        count = utmost(rng, self._most(lambda n: self.cost(*sequence(n)), work))
        new, total = sequence(count)
        if self.ragged and not prefill:
            new = min(rng.choice((1, 1, 1, 2, 5)), total)
        shorter = [sequence(edgy(rng, min(count, 40))) for _ in range(rng.choice((0, 0, 1, 2)))]
        return rng.sample([(new, total), *shorter], len(shorter) + 1)

    def _packed(self, wanted: list[Lengths]) -> list[Lengths]:
        """Each that is still affordable. Even the heaviest heads get a few, or all short ones."""
        lengths, left = list[Lengths](), float(_PACKED[self.size.interpreted] * self.size.work)
        for new, total in wanted:
            sure = len(lengths) < 4 if self.size.interpreted else total <= _SHORT
            if sure or self.cost(new, total) <= left:
                lengths.append((new, total))
                left -= self.cost(new, total)
        return lengths

    def _batch(self, count: int, tokens: int, share: float = 1.0) -> list[Lengths]:
        rng, work = self.rng, share * self.size.work / count
        kinds = rng.choice((_KINDS, _KINDS, _KINDS, *([kind] for kind in _KINDS)))
        kinds = kinds if self.ragged else ["decode"]
        distinct = count if count <= 2 * PALETTE else PALETTE
        lengths = [self._fitted(rng.choice(kinds), tokens, work) for _ in range(distinct)]
        lengths += rng.choices(lengths, k=count - distinct)
        if chance(rng, 0.08):
            return lengths[:1] * count
        if chance(rng, 0.08):  # speculative decoding: the same few queries in each
            new = min(rng.randint(2, 5), *(total for _, total in lengths)) if self.ragged else 1
            totals = [total for _, total in lengths]
            return [(new, _across_an_edge(rng, new, n) if chance(rng, 0.5) else n) for n in totals]
        return sorted(lengths, reverse=chance(rng, 0.5)) if chance(rng, 0.1) else lengths

    def _fitted(self, kind: str, tokens: int, work: float) -> Lengths:
        """One sequence. Even the heaviest heads get a few dozen keys."""
        rng, steps = self.rng, [self.page]
        most = max(self._most(lambda n: self.cost(n if kind == "prefill" else 1, n), work), 34)
        total = edgy(rng, min(max(tokens, 2 * self.page + 1), most), 1, steps)
        new = min(total, max(self._most(lambda n: self.cost(n, total), work), 3))
        if kind == "prefill":
            return new, new
        if kind == "chunk":
            return edgy(rng, new, 1, steps), total
        return (min(new, rng.randint(2, 8)) if kind == "few" else 1), total

    def _many(self) -> list[Lengths]:
        most = min(self._room(1, 24), max(self.size.tokens // 32, 70))
        lengths = self._batch(utmost(self.rng, most), self.rng.choice((20, 70, 300)))
        if chance(self.rng, 0.4):  # one long sequence among the short
            # A plain kernel pads all of them to its length.
            longest = self._most(lambda n: self.cost(1, n), 4 * self.size.work / len(lengths))
            lengths[self.rng.randrange(len(lengths))] = (1, utmost(self.rng, longest))
        return lengths

    def _long(self, prefill: bool) -> list[Lengths]:
        rng, work = self.rng, self.size.work
        count = rng.choice((1, 1, 1, 1, 1, 2, 3)) if self.size.extreme != "reach" else 1
        lengths = [self._longest(prefill, work / count) for _ in range(count)]
        if chance(rng, 0.5):
            lengths += self._batch(rng.randint(1, 3), 200, share=0.1)
            rng.shuffle(lengths)
        return lengths

    def _longest(self, prefill: bool, work: float) -> Lengths:
        rng, steps = self.rng, [self.page, 512, 1024]
        if prefill:
            prefix = rng.choice((0, 0, edgy(rng, 64), edgy(rng, 1100)))
            new = utmost(rng, self._most(lambda n: self.cost(n, n + prefix), work), steps)
            return new, new + prefix
        if self.size.extreme == "reach":
            most = self._most(lambda n: self.cost(1, n), work)
            total = edgy(rng, most, min(most, (1 << (most - 1).bit_length() >> 1) + 1), steps)
            return min(rng.choice((1, 2)) if self.ragged else 1, total), total
        new = rng.choice((1, 1, 1, 2, edgy(rng, 40))) if self.ragged else 1
        total = utmost(rng, self._most(lambda n: self.cost(new, n), work), steps)
        return min(new, total), total

    def _room(self, new: int, total: int) -> int:
        """How many such sequences fit."""
        return max(int(self.size.work / self.cost(new, total)), 1)

    def _most(self, cost: Callable[[int], float], work: float) -> int:
        """The largest count that `work` pays for, and at least 1."""
        limit = max(self.size.tokens, 2 * self.page + 1)
        return max(bisect(range(1, limit + 1), work, key=cost), 1)


def _across_an_edge(rng: Random, new: int, total: int) -> int:
    """A length near the total, at which a power of two lies among the new tokens."""
    return max((1 << total.bit_length() - 1) + rng.randrange(1, max(new, 2)), new)
