"""The batch of an `indexer_logits` case: its lengths and pages, and how they are drawn."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.expectations import Outputs
from oracle.core.formats import Precision
from oracle.core.memory import Memory
from oracle.core.op import AnyWidth, Config, Result
from oracle.core.recorded.arrays import gathered
from oracle.core.sizes import EDGES, Size, chance, counted, edgy, goals_past, utmost
from oracle.declare import Kernel
from oracle.ops.slots.table import TableCase, TableOp
from oracle.spec.case import Tensors
from oracle.spec.shrinking import Batch, listed_in_words

_LONGEST = ("max_seq_len", "max_query_len")
# In the time that one query takes with one key:
_KEY_COST = 4  # making a key
_SEQUENCE_COST = 700  # a turn of the reference's loop


def live_columns(seq_lens: Tensor, width: int, page_size: int) -> Tensor:
    """The entries of a block table that hold tokens."""
    return page_size * torch.arange(width) < seq_lens[:, None]


@dataclass(frozen=True, kw_only=True)
class IndexerCase(TableCase):
    @property
    def max_seq_len(self) -> int:
        return max(map(sum, self.batch))

    @property
    def max_query_len(self) -> int:
        return max(self.lengths)

    @property
    def pages_needed(self) -> int:
        return sum(-(-sum(each) // self.sizes["page_size"]) for each in self.batch)

    def with_batch(self, batch: Batch, padding: int | None = None) -> Self:
        other = super().with_batch(batch, padding)
        other = other.having(pages=other.pages_needed + 2)
        return other.far() if self.first_slot else other

    def validate(self) -> None:
        super().validate()
        require(self.max_query_len <= self.room, "a sequence has more queries than its pages hold")


class Indexer(TableOp[IndexerCase]):
    case_base = IndexerCase
    heads_seen = 0

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        self.arguments = (*self.arguments, *_LONGEST)
        self.extremes = ("keys", "seqs", "tokens", "keys", "keys", "tokens")
        self.many_rows = ("tokens", "seqs")

    def facts(self) -> tuple[str, ...]:
        return (*super().facts(), *_LONGEST)

    def cost(self, config: Config) -> float:
        """Long contexts are wanted at the models' sizes too."""
        return 1

    def _valid(self, case: IndexerCase) -> IndexerCase | None:
        return super()._valid(case.having(pages=max(case.sizes["pages"], case.pages_needed)))

    @staticmethod
    def draw_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
        return rng.choice(((0, 0), (0, 0), (-3, 5), (-7, -3), (4, 6)))

    def draw_shape(self, rng: Random, case: IndexerCase, size: Size) -> IndexerCase:
        """`pairs` counts a query with a key. An interpreter also pays for each query."""
        pairs = size.work * 24 if size.interpreted else size.work // 160
        queries = size.work // 20 if size.interpreted else min(math.isqrt(pairs), size.tokens)
        seqs = min(max(pairs // _SEQUENCE_COST, 4), queries, 512)
        if size.extreme:
            seqs = utmost(rng, seqs) if size.extreme == "seqs" else rng.randint(1, 2)
            queries = utmost(rng, queries) if size.extreme == "tokens" else rng.randint(1, 3)
        else:
            seqs, queries = edgy(rng, min(seqs, 9)), edgy(rng, queries // 2)
        lengths = self.draw_lengths(rng, seqs, queries)
        most = max(min(2 * pairs // (sum(lengths) + _KEY_COST * seqs), size.tokens), 3)
        if size.extreme == "keys" and size.tokens > 2**16 and chance(rng, 0.3):
            keys = (1 << size.tokens.bit_length() - 1) + edgy(rng, 1400)
        elif size.edge is not None:
            keys = EDGES[size.edge * 3 % len(EDGES)]
        else:
            keys = utmost(rng, most) if size.extreme == "keys" else edgy(rng, most)
        case = case.having(width=-(-keys // case.sizes["page_size"]))
        case = self.draw_firsts(rng, case.with_batch([(n, 0) for n in lengths]), keys)
        return case.having(width=case.least_width + rng.choice((0, 0, 1, 3)))

    @property
    def goals(self) -> Sequence[str]:
        return goals_past("keys")

    def reached(self, case: IndexerCase) -> set[str]:
        return {*goals_past("keys", max((sum(x) for x in case.batch if x[0]), default=0))}

    def resizable(self) -> list[str]:
        return []

    def sizes_in_words(self, case: IndexerCase) -> list[str]:
        sizes, batch = case.sizes, [counted(case.sizes["tokens"], "token")]
        batch = listed_in_words(case.batch, self.members, "sequence") if case.segments else batch
        heads = f"{sizes['q_heads']} heads of {sizes['head_size']}"
        return [*batch, heads, f"pages of {sizes['page_size']}"]

    def pack(self, inputs: Tensors[IndexerCase], memory: Memory) -> Mapping[str, Any]:
        given = inputs.tensors
        longest = int(given["seq_lens"].max()), int(given["query_start"].diff().max())
        return {**super().pack(inputs, memory), **dict(zip(_LONGEST, longest, strict=True))}

    def results(self, inputs: Tensors[IndexerCase]) -> Sequence[Result]:
        return [each._replace(shape=AnyWidth(each.shape)) for each in super().results(inputs)]

    def defined(self, inputs: Tensors[IndexerCase], outputs: Outputs) -> Outputs:
        starts = inputs.tensors["query_start"].long()
        seq = torch.repeat_interleave(starts.diff())
        position = torch.arange(len(seq)) + (inputs.tensors["seq_lens"] - starts[1:])[seq]
        return {"out": outputs["out"][torch.arange(inputs.case.room) <= position[:, None]]}

    def adopted(self, arguments: Mapping[str, object]) -> Mapping[str, object]:
        """Only the pages that hold tokens are read. The rest of the table may hold anything."""
        table = self.given(arguments, "block_table", 2).cpu()
        seq_lens, cache = self.given(arguments, "seq_lens", 1), self.given(arguments, "k_cache", 3)
        require(len(seq_lens) == len(table), "seq_lens needs a length for each row of block_table")
        live = live_columns(seq_lens.cpu(), table.shape[1], cache.shape[1])
        used, renumbered = table[live].long().unique(return_inverse=True)
        inside = ((used >= 0) & (used < len(cache))).all()
        require(inside and len(used), f"block_table must name pages in [0, {len(cache)})")
        scales = self.given(arguments, "k_scale_cache", 2)
        require(len(scales) == len(cache), "k_scale_cache needs as many pages as k_cache has")
        return {
            **super().adopted(arguments),
            "block_table": torch.zeros_like(table).masked_scatter(live, renumbered.to(table.dtype)),
            "k_cache": gathered(cache, 0, used),
            "k_scale_cache": gathered(scales, 0, used),
            "pages": len(used),
        }
