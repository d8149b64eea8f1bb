"""`sparse_attention`: each query attends only to the positions in its row of `topk_indices`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.core.stream import Stream
from oracle.declare import UsageError
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.op import PagedAttention
from oracle.reference.variants import selected_keys
from oracle.spec.definition import op

_UNPICKED = 2**62


@dataclass(frozen=True, kw_only=True)
class SparseCase(AttentionCase):
    """A query picks `topk` of the keys up to its own, or all of them if there are fewer."""

    topk: int = 1
    sparser: bool = False  # some queries pick fewer than they could
    holes: bool = False  # -1 stands anywhere in a row, and not only at its end
    unsorted: bool = False

    @property
    def steps(self) -> list[int]:
        return [*super().steps, self.topk]

    def validate(self) -> None:
        super().validate()
        require_range("topk", self.topk, 1, MAX_ELEMENTS // self.rows)
        pairs = sum(new * total for new, total in self.lengths)
        require_range("the number of pairs of a query and a key", pairs, 0, MAX_ELEMENTS)


@op
class SparseAttention(PagedAttention[SparseCase]):
    name = "sparse_attention"
    case_type = SparseCase
    arguments = (*PagedAttention.arguments, "topk_indices")
    token_views = {**PagedAttention.token_views, "topk_indices": ("fused", "spaced")}  # noqa: RUF012

    def validate(self) -> None:
        super().validate()
        require(self.kernel.names("topk_indices"), "it must take topk_indices")

    def facts(self) -> tuple[str, ...]:
        return (*super().facts(), "topk")

    def generate(self, rng: Random, config: Config, size: Size) -> SparseCase:
        case = super().generate(rng, config, size)
        # A kernel gathers K and V for each query apart.
        room = size.work * 32 if size.interpreted else 2 * size.work // case.head_size
        most = min(max(room // (case.rows * case.q_heads), 8), 2 * case.max_seq_len + 8, 4200)
        topk = rng.choice((edgy(rng, most), edgy(rng, most), 1 << most.bit_length() >> 1))
        flags = {name: chance(rng, odds) for name, (odds, _) in _ROW_KINDS.items()}
        return case.but(topk=topk, **flags)

    def conditions(self, case: SparseCase) -> Iterator[Condition[SparseCase]]:
        yield from super().conditions(case)
        for name, (_, phrase) in _ROW_KINDS.items():
            if getattr(case, name):
                yield Condition(name, phrase, case.but(**{name: False}))

    def smaller(self, case: SparseCase) -> Iterator[tuple[str, SparseCase]]:
        yield from super().smaller(case)
        yield from (("topk", case.but(topk=topk)) for topk in fewer(case.topk))

    def describe(self, case: SparseCase) -> str:
        return f"{super().describe(case)}, top {case.topk}"

    def build(self, case: SparseCase) -> Batch:
        batch = super().build(case)
        distinct = {id(each): each for each in batch.sequences}
        picked = {
            key: each._replace(selected=_pick(case, each, turn))
            for turn, (key, each) in enumerate(distinct.items())
        }
        return replace(batch, sequences=[picked[id(each)] for each in batch.sequences])

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, Any]:
        case = inputs.case
        assert isinstance(case, SparseCase)
        stream = Stream(case.seed, "order")
        rows = [_indices(case, stream, each) for each in inputs.sequences]
        rows.append(torch.full((case.padding_rows, case.topk), -1))
        return {**super().pack(inputs, memory), "topk_indices": torch.cat(rows).int()}

    def own_fields(self, arguments: Mapping[str, object]) -> dict[str, object]:
        return {"topk": self.given(arguments, "topk_indices", 2).shape[1]}

    def batch_of(self, arguments: Mapping[str, object]) -> Batch:
        batch, indices = super().batch_of(arguments), self.given(arguments, "topk_indices")
        require(len(indices) == batch.case.rows, "topk_indices needs a row for each row of q")
        require(not indices.is_floating_point(), "topk_indices must be integers")
        try:
            sequences = [
                _selecting(each, indices[rows].long().cpu())
                for each, rows in zip(batch.sequences, batch.row_ranges, strict=True)
            ]
        except (ValueError, IndexError) as error:
            raise UsageError(str(error)) from None
        require((indices[: sum(batch.case.query_lens)] >= 0).any(), "no query has a key")
        return replace(batch, sequences=sequences)


_ROW_KINDS = {
    "sparser": (0.35, "queries that pick fewer keys than they could"),
    "holes": (0.35, "-1 among the indices"),
    "unsorted": (0.7, "indices out of order"),
}


def _selecting(tokens: Tokens, indices: Tensor) -> Tokens:
    """A key that no query selects may hold NaN, which must not reach the bound."""
    selected = selected_keys(indices, len(tokens.k))
    unseen = ~selected.any(0)[:, None, None]
    k, v = (
        bits(x).masked_fill(unseen & ~x.float().isfinite(), 0).view(x.dtype)
        for x in (tokens.k, tokens.v)
    )
    return Tokens(tokens.q, k, v, selected)


def _pick(case: SparseCase, tokens: Tokens, sequence: int) -> Tensor:
    """[queries, keys]: at least one key for each query, often its own and the first."""
    queries, keys = len(tokens.q), len(tokens.k)
    if not queries or not keys:
        return torch.zeros(queries, keys, dtype=torch.bool)
    stream, position = Stream(case.seed, "pick", keys, sequence), torch.arange(keys)
    own = torch.arange(keys - queries, keys)[:, None]
    rank = 1 + stream.integers(2**30, queries, keys)
    rank[:, :1] *= stream.integers(3, queries, 1) > 0
    favoured = (stream.integers(2, queries, 1) == 0) | bool(case.window)  # no row may be empty
    rank = rank.masked_fill((position == own) & favoured, -1) * keys + position  # all distinct
    allowed = (position <= own) | (not case.causal)
    count = allowed.sum(1, keepdim=True).clamp(max=case.topk)
    if case.sparser:
        count = count - stream.integers(2**30, queries, 1) % count * stream.integers(2, queries, 1)
    rank = rank.masked_fill(~allowed, _UNPICKED)
    last = rank.topk(min(case.topk, keys), 1, largest=False).values.gather(1, count - 1)
    return rank <= last


def _indices(case: SparseCase, stream: Stream, tokens: Tokens) -> Tensor:
    """[queries, topk]: the picked positions, and -1 for none."""
    assert tokens.selected is not None
    queries = len(tokens.selected)
    row, position = tokens.selected.nonzero(as_tuple=True)
    indices = torch.full((queries, case.topk), -1)
    indices[row, torch.arange(len(row)) - torch.searchsorted(row, row)] = position
    if case.unsorted:
        order = stream.integers(2**30, queries, case.topk).masked_fill(indices < 0, _UNPICKED)
        indices = indices.gather(1, order.argsort(stable=True))
    if case.holes:  # spread the row out, in the same order
        places = stream.integers(2**30, queries, case.topk).argsort(stable=True)
        places = (places + case.topk * (indices < 0)).sort().values % case.topk
        indices = torch.empty_like(indices).scatter_(1, places, indices)
    return indices
