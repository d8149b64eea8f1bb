"""The sparse selection: a query sees only the positions in its row of `topk_indices`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from random import Random

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.op import Condition
from oracle.core.paged.case import P, PagedCase
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.core.stream import Stream
from oracle.declare import UsageError
from oracle.ops.attention.masks.mask import HIDDEN_FILLS, Mask, Packing, Rule, Viewpoint
from oracle.reference.variants import selected_keys

MODELS_TOPK = 2048
_UNPICKED = 2**62
_ROW_KINDS = {  # how often each is drawn, and its words
    "sparser": (0.35, "queries that pick fewer keys than they could"),
    "holes": (0.35, "-1 among the indices"),
    "unsorted": (0.7, "indices out of order"),
}


@dataclass(frozen=True)
class Selection(Mask):
    """A query picks `topk` of the keys up to its own, or all of them if there are fewer."""

    topk: int
    sparser: bool  # some queries pick fewer than they could
    holes: bool  # -1 stands anywhere in a row, and not only at its end
    unsorted: bool
    later_keys: bool  # may be picked too
    own_key: bool  # is always picked, since another mask may hide all the rest

    name = "topk_indices"
    forms = ("topk_slots",)
    excludes = ("spans", "mask", "chunk_size")

    def table(self, case: PagedCase, queries: int, keys: int, turn: int) -> Tensor:
        """At least one key for each query, often its own and the first."""
        if not queries or not keys:
            return torch.zeros(queries, keys, dtype=torch.bool)
        stream, position = Stream(case.seed, "pick", keys, turn), torch.arange(keys)
        own = torch.arange(keys - queries, keys)[:, None]
        rank = 1 + stream.integers(2**30, queries, keys)
        rank[:, :1] *= stream.integers(3, queries, 1) > 0
        favoured = (stream.integers(2, queries, 1) == 0) | self.own_key
        rank = rank.masked_fill((position == own) & favoured, -1) * keys + position  # all distinct
        allowed = (position <= own) | self.later_keys
        count = allowed.sum(1, keepdim=True).clamp(max=self.topk)
        if self.sparser:
            count = count - stream.integers(2**30, queries, 1) % count * stream.integers(
                2, queries, 1
            )
        rank = rank.masked_fill(~allowed, _UNPICKED)
        last = rank.topk(min(self.topk, keys), 1, largest=False).values.gather(1, count - 1)
        return rank <= last

    def fitted(self, table: Tensor) -> Tensor:
        own = table.shape[1] - len(table)
        table = table.clone() if self.later_keys else table.tril(own)
        table &= table.cumsum(1) <= self.topk
        table.diagonal(own).logical_or_(~table.any(1)[: table.shape[1]])
        return table

    def hides_slots(self, case: PagedCase) -> bool:
        return True

    def arguments(self, case: PagedCase, packing: Packing) -> dict[str, object]:
        def listed(*, slots: bool) -> Tensor:
            stream, size = Stream(case.seed, "order"), case.page_size
            rows = [self._indices(stream, each) for each in packing.tables]
            if slots:
                pairs = zip(rows, packing.placement.table, strict=True)
                rows = [
                    (pages[x // size] * size + x % size).where(x >= 0, -1) for x, pages in pairs
                ]
            padding = torch.full((case.rows - sum(case.query_lens), self.topk), -1)
            return torch.cat([*rows, padding]).int()

        return {
            "topk_indices": lambda: listed(slots=False),
            "topk_slots": lambda: listed(slots=True),
        }

    def _indices(self, stream: Stream, table: Tensor) -> Tensor:
        """[queries, topk]: the picked positions, and -1 for none."""
        shape = len(table), self.topk
        row, position = table.nonzero(as_tuple=True)
        indices = torch.full(shape, -1)
        indices[row, torch.arange(len(row)) - torch.searchsorted(row, row)] = position
        if self.unsorted:
            order = stream.integers(2**30, *shape).masked_fill(indices < 0, _UNPICKED)
            indices = indices.gather(1, order.argsort(stable=True))
        if self.holes:  # spread the row out, in the same order
            places = stream.integers(2**30, *shape).argsort(stable=True)
            places = (places + self.topk * (indices < 0)).sort().values % self.topk
            indices = torch.empty_like(indices).scatter_(1, places, indices)
        return indices

    def read(self, case: P, given: Mapping[str, object]) -> P:
        indices = _given(given)
        require(len(indices) == case.rows, "topk_indices needs a row for each row of q")
        require((indices[: sum(case.query_lens)] >= 0).any(), "no query has a key")
        before, after = indices[:, :-1], indices[:, 1:]
        holes, unsorted = (before < 0) & (after >= 0), (after >= 0) & (after < before)
        flags = {"holes": bool(holes.any()), "unsorted": bool(unsorted.any())}
        return case.but(topk=indices.shape[1], **flags)

    def read_tables(self, case: PagedCase, given: Mapping[str, object]) -> list[Tensor]:
        indices = _given(given).long().cpu()
        rows = zip(pairwise(accumulate(case.query_lens, initial=0)), case.seq_lens, strict=True)
        try:
            return [selected_keys(indices[start:stop], keys) for (start, stop), keys in rows]
        except (ValueError, IndexError) as error:
            raise UsageError(str(error)) from None

    def validate(self, case: PagedCase) -> None:
        require_range("topk", self.topk, 1, MAX_ELEMENTS // case.rows)
        pairs = sum(new * total for new, total in case.lengths)
        require_range("the number of pairs of a query and a key", pairs, 0, MAX_ELEMENTS)

    def draw_last(self, rng: Random, case: P, size: Size) -> P:
        # A kernel gathers K and V for each query apart.
        room = size.work * 32 if size.interpreted else 2 * size.work // case.head_size
        most = min(max(room // (case.rows * case.q_heads), 8), 2 * case.max_seq_len + 8, 4200)
        topk = rng.choice((edgy(rng, most), edgy(rng, most), 1 << most.bit_length() >> 1))
        flags = {name: chance(rng, odds) for name, (odds, _) in _ROW_KINDS.items()}
        return case.but(topk=topk, **flags)

    def steps(self) -> list[int]:
        return [self.topk]

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        for name, (_, phrase) in _ROW_KINDS.items():
            if getattr(self, name):
                yield Condition(name, phrase, case.but(**{name: False}))

    def smaller(self, case: P) -> Iterator[tuple[str, P]]:
        return (("topk", case.but(topk=topk)) for topk in fewer(self.topk))

    def words(self) -> list[str]:
        return [f"top {self.topk}"]

    def varied(self, case: P, step: int) -> P:
        return case.but(topk=self.topk + 5 * (step + 1))

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        sentence = "topk_indices is ignored."
        yield "ignored-topk-indices", sentence, lambda x: replace(x, tables=()).seen
        sentence = "The query's own key is attended, although it is not picked."
        yield "extra-key", sentence, lambda x: x.seen | (x.key == x.position)
        for name, key in (("first", 0), ("last", -1)):
            yield "extra-key", f"An index of -1 is taken for the {name} key.", _padding_seen(key)
        if not query.given:
            return
        sentence = "The list is taken to end at its first -1."
        yield "missed-key", sentence, _reading(lambda row: (row >= 0).cummin(0).values)
        for count in (1 << bit for bit in reversed(range(4, (self.topk - 1).bit_length()))):
            yield "missed-key", f"Only {count:,} entries of the list are read.", _first(count)
        sentence = "Slot 0 is taken for padding."
        yield "missed-key", sentence, _reading(lambda row: row != 0, "topk_slots")


@dataclass(frozen=True)
class LatentSelection(Selection):
    """The selection of sparse MLA. All heads share the keys that a query gathers."""

    empty_rows: bool  # some queries pick no key

    @property
    def irregular(self) -> bool:
        return True

    def table(self, case: PagedCase, queries: int, keys: int, turn: int) -> Tensor:
        table = super().table(case, queries, keys, turn)
        if self.empty_rows and table.numel():
            empty = Stream(case.seed, "empty", keys, turn).integers(3, queries) == 0
            # The last query of the longest sequence keeps its keys, so something is judged.
            empty[-1] &= keys < max(total for new, total in case.lengths if new)
            table[empty] = False
        return table

    def fitted(self, table: Tensor) -> Tensor:
        fitted = super().fitted(table)
        return fitted & table.any(1, keepdim=True) if self.empty_rows else fitted

    def read(self, case: P, given: Mapping[str, object]) -> P:
        case, picked = super().read(case, given), _given(given)[: sum(case.query_lens)] >= 0
        keyless = case.lengths.count((1, 0))
        return case.but(empty_rows=int((~picked.any(1)).sum()) > keyless)

    def draw_last(self, rng: Random, case: P, size: Size) -> P:
        room = (
            size.work * 96 // max(case.q_heads, 16)
            if size.interpreted
            else 8 * size.work // case.head_size
        )
        most = min(max(room // case.rows, 8), MODELS_TOPK)
        picking, power = min(most, case.max_seq_len), 1 << most.bit_length() >> 1
        topk = rng.choice((edgy(rng, most), edgy(rng, picking), edgy(rng, picking), power))
        if case.max_seq_len > MODELS_TOPK and case.rows <= 8 and chance(rng, 0.6):
            topk = MODELS_TOPK
        flags = {name: chance(rng, odds) for name, (odds, _) in _ROW_KINDS.items()}
        fill = rng.choice(HIDDEN_FILLS)
        return case.but(topk=topk, empty_rows=chance(rng, 0.25), outside_mask=fill, **flags)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if self.empty_rows:
            filled = case.but(empty_rows=False)
            yield Condition("empty_row", "a query that picks no key", filled, "no_empty_sequences")
        yield from super().conditions(case)
        yield Condition(self.name, "a selection of keys", case.but(topk=None))


def _reading(read: Callable[[Tensor], Tensor], form: str = "topk_indices") -> Rule:
    """What a query sees if only some entries of its list are read."""

    def rule(x: Viewpoint) -> Tensor:
        assert x.given
        return x.seen & torch.isin(x.key, x.given("topk_indices")[read(x.given(form))])

    return rule


def _first(count: int) -> Rule:
    return _reading(lambda row: torch.arange(len(row)) < count)


def _padding_seen(key: int) -> Rule:
    def rule(x: Viewpoint) -> Tensor:
        counts = x.seen.long()
        counts[key] += x.own(Selection).topk - x.tables[x.sequence][x.index].sum()
        return counts

    return rule


def _given(given: Mapping[str, object]) -> Tensor:
    indices = given.get("topk_indices")
    if not isinstance(indices, Tensor) or indices.dim() != 2 or indices.is_floating_point():
        raise UsageError("topk_indices must be a tensor of integers, [tokens, k]")
    return indices
