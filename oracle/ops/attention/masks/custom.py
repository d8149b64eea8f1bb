"""A custom mask: one bit for each query and key, in place of the causal rule."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.op import Condition, Config
from oracle.core.paged.case import P, PagedCase
from oracle.core.paged.forms import starts, vector
from oracle.core.sizes import chance
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.attention.masks.causal import Causal
from oracle.ops.attention.masks.mask import HIDDEN_FILLS, Mask, Packing, Rule, Viewpoint


def _tree(stream: Stream, new: int) -> Tensor:
    """A draft sees its ancestors. Its parent is the draft before it, an earlier one, or none."""
    seen = torch.eye(new, dtype=torch.bool)
    index = torch.arange(new)
    anywhere = stream.integers(2**30, new) % (index + 1) - 1
    chained = stream.integers(4, new) < stream.integers(4, 1)
    for child, parent in enumerate(torch.where(chained, index - 1, anywhere).tolist()):
        if parent >= 0:
            seen[child] |= seen[parent]
    return seen


def _blocks(stream: Stream, new: int) -> Tensor:
    """The tokens of a block see each other, and all that came before."""
    mean_size = 2 << int(stream.integers(new.bit_length(), 1))
    block = (stream.integers(mean_size, new) == 0).cumsum(0)
    return block[:, None] >= block


def _bits(stream: Stream, queries: int, keys: int) -> Tensor:
    """Few, half or nearly all, so that some whole tiles are hidden and some have one hole."""
    share = (1, 16, 128, 128, 240, 255)[int(stream.integers(6, 1))]
    return torch.from_numpy(stream.words("u1", queries, keys) < share)


# What the new tokens see of each other, and its words.
PATTERNS: dict[str, tuple[Callable[[Stream, int], Tensor], str]] = {
    "tree": (_tree, "a tree"),
    "blocks": (_blocks, "blocks"),
    "bits": (lambda stream, new: _bits(stream, new, new), "arbitrary bits"),
}


@dataclass(frozen=True)
class CustomMask(Mask):
    pattern: str | None
    hides_prefix: bool = False  # it may hide cached keys
    shows_later: bool = False  # it may show keys after the query's own

    name = "mask"
    forms = ("mask_start",)
    # A key's place in a tree is not its position, which is what ALiBi takes.
    excludes = ("window", "spans", "chunk_size", "alibi_slopes")

    @property
    def irregular(self) -> bool:
        return self.pattern is not None

    def stop(self, position: int, keys: int) -> int:
        return position + 1 if self.pattern and not self.shows_later else keys

    def table(self, case: PagedCase, queries: int, keys: int, turn: int) -> Tensor | None:
        if not self.pattern:
            return None
        table = torch.ones(queries, keys, dtype=torch.bool)
        if table.numel():
            past, stream = keys - queries, Stream(case.seed, "mask", turn)
            table[:, past:] = PATTERNS[self.pattern][0](stream, queries)
            if self.hides_prefix:
                table[:, :past] = _prefix(Stream(case.seed, "prefix", turn), queries, past)
        return self.fitted(table)

    def hides_slots(self, case: PagedCase) -> bool:
        return self.hides_prefix and self.pattern is not None and max(case.past_lens) > 0

    def fitted(self, table: Tensor) -> Tensor | None:
        if not self.pattern:
            return None
        queries, keys = table.shape
        table = table.clone() if self.shows_later else table.tril(keys - queries)
        table[:, : max(keys - queries, 0)] |= not self.hides_prefix
        table.diagonal(keys - queries).fill_(True)
        return table

    def arguments(self, case: PagedCase, packing: Packing) -> dict[str, object]:
        def flat() -> Tensor | None:
            return torch.cat([each.flatten() for each in packing.tables]) if self.pattern else None

        counts = [*map(operator.mul, case.query_lens, case.seq_lens), *[0] * packing.padding_seqs]
        return {"mask": flat, "mask_start": lambda: starts(counts)}

    def read(self, case: P, given: Mapping[str, object]) -> P:
        if "mask" not in given:
            return case
        tables = _given(case, given)
        return case.but(mask="bits", **_uses(tables))

    def read_tables(self, case: PagedCase, given: Mapping[str, object]) -> list[Tensor] | None:
        return _given(case, given) if self.pattern else None

    def validate(self, case: PagedCase) -> None:
        if self.pattern is not None:
            choose("pattern of mask", self.pattern, PATTERNS)
            bits = sum(new * total for new, total in case.lengths)
            require_range("the size of mask", bits, 0, 2**31 - 1)

    def draw(self, rng: Random, case: P, config: Config) -> P:
        if not config.get("mask"):
            return case
        pattern = rng.choice(("tree", "tree", "blocks", "bits", "bits"))
        return case.but(
            mask=pattern,
            mask_hides_prefix=chance(
                rng, 0.8 if pattern == "bits" or case.max_query_len == 1 else 0.3
            ),
            mask_shows_later=pattern == "blocks" or (pattern == "bits" and chance(rng, 0.7)),
            outside_mask=rng.choice(HIDDEN_FILLS),
        )

    def alone(self, case: P, table: Tensor | None) -> P:
        """Drafts that an earlier chunk brought are cached keys, and a tree hides some."""
        return case.but(**_uses([table])) if self.pattern and table is not None else case

    def without(self, case: P) -> P:
        return case.but(mask=None)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if not self.pattern:
            return
        if self.hides_slots(case):
            opened = case.but(mask_hides_prefix=False)
            yield Condition("hidden_prefix", "a mask that hides cached keys", opened, "open_prefix")
        if self.shows_later and case.max_query_len > 1:
            causal = case.but(mask_shows_later=False)
            yield Condition("later_keys", "a mask that shows later keys", causal, "causal_mask")
        yield Condition("mask", "a mask", self.without(case))

    def words(self) -> list[str]:
        return [f"a mask of {PATTERNS[self.pattern][1]}"] if self.pattern else []

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        if not self.pattern:
            return
        yield (
            "ignored-mask",
            "The mask is ignored: the causal rule is applied.",
            lambda x: x.key <= x.position,
        )
        yield "ignored-mask", "The mask is ignored: every key is attended.", lambda x: x.key >= 0
        sentence = "The causal rule is applied beside the mask, which should replace it."
        yield "missed-key", sentence, lambda x: x.seen_under(Causal(on=True))
        sentence = "The mask is not applied to the cached keys."
        yield "extra-key", sentence, lambda x: x.seen | (x.key < x.past)
        yield (
            "ignored-mask-start",
            "mask_start is ignored.",
            _read_at(lambda x, start: x.index * x.keys),
        )
        for sentence, offset in _MISREAD.items():
            yield "misordered-mask", sentence, _read_at(offset)
        yield "misordered-mask", "The mask of the new tokens is transposed.", _transposed


def _prefix(stream: Stream, queries: int, past: int) -> Tensor:
    """What is seen of the cached keys: a window, the same few for all, or arbitrary bits."""
    kind, key = int(stream.integers(4, 1)), torch.arange(past)
    if kind == 0:
        return key >= stream.integers(past + 1, 1) + torch.arange(queries)[:, None]
    return _bits(stream, 1 if kind == 1 else queries, past)


def _given(case: PagedCase, given: Mapping[str, object]) -> list[Tensor]:
    """Each sequence's [queries, keys] of a caller's flat mask."""
    flat, begins = vector(given, "mask"), vector(given, "mask_start")
    assert flat is not None
    require(not flat.is_floating_point(), "mask must be a flat tensor of bools, not a bias")
    counts = [new * total for new, total in case.lengths]
    firsts = (starts(counts) if begins is None else begins).tolist()
    require(len(firsts) >= len(counts), "mask_start needs an entry for each sequence")
    parts = list(zip(firsts, counts, case.lengths, strict=False))
    inside = all(0 <= first <= len(flat) - count for first, count, _ in parts if count)
    require(inside, f"mask has {len(flat):,} entries, too few for mask_start and seq_lens")
    flat = flat.cpu().bool()
    return [flat[first : first + count].view(shape) for first, count, shape in parts]


def _uses(tables: list[Tensor]) -> dict[str, bool]:
    """The case's fields that say what these tables do."""
    pairs = [(each, each.shape[1] - len(each)) for each in tables if each.numel()]
    return {
        "mask_hides_prefix": any(not each[:, :past].all() for each, past in pairs),
        "mask_shows_later": any(bool(each.triu(past + 1).any()) for each, past in pairs),
    }


Offset = Callable[[Viewpoint, int], int]  # of the query's row, from that of its sequence
_MISREAD: dict[str, Offset] = {
    "Every query has the mask of its sequence's first.": lambda x, start: start,
    "The mask's rows are taken to be as long as the new tokens.": lambda x, start: (
        start + x.index * (x.keys - x.past)
    ),
    "The mask's rows are taken to be as long as the longest sequence.": lambda x, start: (
        start + x.index * max(each.shape[1] for each in x.tables)
    ),
    "The mask's row is found by the query's position.": lambda x, start: (
        start + x.position * x.keys
    ),
}


def _read_at(offset: Offset) -> Rule:
    def rule(x: Viewpoint) -> Tensor:
        flat = torch.cat([each.flatten() for each in x.tables])
        start = sum(each.numel() for each in x.tables[: x.sequence])
        return flat[(offset(x, start) + x.key).clamp(max=len(flat) - 1)]

    return rule


def _transposed(x: Viewpoint) -> Tensor:
    return torch.cat([x.seen[: x.past], x.tables[x.sequence][:, x.position]])
