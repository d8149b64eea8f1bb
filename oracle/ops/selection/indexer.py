"""The `indexer_logits` op: how much each key matters to a query, for `top_k` to choose by.

docs/ops/selection.md derives its bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.expectations import Within
from oracle.core.formats import Precision
from oracle.core.sizes import PAGE_SIZES
from oracle.core.stream import Stream
from oracle.ops.selection.paging import Indexer, IndexerCase, live_columns
from oracle.reference import selection
from oracle.spec.definition import op
from oracle.spec.keywords import Axis, Offsets, Pool

if TYPE_CHECKING:
    from jaxtyping import Float8e4m3fn, Float32, Int32

_HEADS = [(count, 1) for count in (16, 16, 17, 20, 24, 32, 32, 40, 48, 63, 64, 64, 64)]
_PAGED = Pool("block_table", distinct=False)


@op(
    query_start=Offsets("tokens"),
    k_cache=_PAGED,
    k_scale_cache=_PAGED,
    heads=Axis(_HEADS, of="q_heads kv_heads"),
    head_size=(64, 128, 128),
    page_size=(*PAGE_SIZES, 64, 64, 64),
)
def indexer_logits(
    q: Float8e4m3fn[Tensor, "tokens q_heads head_size"],
    weights: Float32[Tensor, "tokens q_heads"],
    k_cache: Float8e4m3fn[Tensor, "pages page_size head_size"],
    k_scale_cache: Float32[Tensor, "pages page_size"],
    block_table: Int32[Tensor, "seqs width"],
    seq_lens: Int32[Tensor, " seqs"],
    query_start: Int32[Tensor, " seqs+1"],
    page_size: int,
) -> Float32[Tensor, "tokens width*page_size"]:
    paged = k_cache, k_scale_cache, block_table, seq_lens, query_start
    return selection.indexer_logits(q, weights, *paged)


indexer_logits.extend(Indexer)


@indexer_logits.probe
def any_code(
    tokens: int, q_heads: int, pages: int, page_size: int, head_size: int, random: Stream
) -> dict[str, Tensor]:
    """Every finite value of e4m3, from the subnormals to 448."""

    def codes(*shape: int) -> Tensor:
        drawn = torch.from_numpy(random.words("u1", *shape, head_size).copy())
        return (drawn - (drawn % 128 == 127).byte()).view(torch.float8_e4m3fn)

    return {"q": codes(tokens, q_heads), "k_cache": codes(pages, page_size)}


@indexer_logits.probe
def few_terms(q: Tensor, weights: Tensor, random: Stream) -> dict[str, Tensor]:
    """Two heads with two lanes each. The bound stays narrow however coarse the sums are."""

    def two_of(x: Tensor) -> Tensor:
        kept = random.integers(x.shape[-1], *x.shape[:-1], 2)
        return torch.zeros_like(x).scatter(-1, kept, x.gather(-1, kept))

    return {"q": two_of(q), "weights": two_of(weights)}


@indexer_logits.prepare
def pages_and_scales(
    case: IndexerCase, width: int, pages: int, page_size: int, random: Stream
) -> dict[str, Tensor]:
    """The rest of a table's row names a page without tokens. Neighbours' scales differ widely."""
    seq_lens = torch.tensor(list(map(sum, case.batch)))
    live, order = live_columns(seq_lens, width, page_size), random.permutation(pages)
    table = torch.full(live.shape, int(order[-1]))
    table[live] = order[torch.arange(int(live.sum())) % pages]
    scales = (1 + random.uniform(pages, page_size)) / (1 << random.integers(12, pages, page_size))
    return {"block_table": table, "seq_lens": seq_lens, "k_scale_cache": 4 * scales}


@indexer_logits.unused
def free_slots(
    block_table: Tensor, seq_lens: Tensor, width: int, pages: int, page_size: int
) -> dict[str, Tensor]:
    held = (seq_lens[:, None] - page_size * torch.arange(width)).flatten().clamp(min=0).long()
    rows = held.new_zeros(pages).scatter_reduce(0, block_table.flatten().long(), held, "amax")
    return dict.fromkeys(("k_cache", "k_scale_cache"), torch.arange(page_size) >= rows[:, None])


@indexer_logits.bound
def sums_of_products(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    exact: Tensor,
    precision: Precision,
) -> Within:
    """Terms that are 0 add no error, and a tensor core may truncate where it should round."""
    lanes, heads = (q != 0).sum(2).amax(1, keepdim=True), (weights != 0).sum(1, keepdim=True)
    weighted = (weights.abs()[..., None] * q.abs()).sum(1, keepdim=True)
    paged = k_cache.abs_(), k_scale_cache.abs_(), block_table, seq_lens, query_start
    terms = selection.indexer_logits(weighted, torch.ones_like(weights[:, :1]), *paged)
    relative = (2 * (lanes + heads + 4) * precision.sums.unit).double().expm1()
    scale = max(float(k_scale_cache.nan_to_num(0, 0).amax()), 1)
    lost = (lanes * weights.abs().sum(1, keepdim=True) + heads + 1) * scale * precision.sums.tiny
    return Within(exact, relative * terms.clamp_(min=0) + 2 * lost, judged=exact > -math.inf)


Queries = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _mistake(cause: str, sentence: str, change: Queries) -> None:
    """The kernel computes the logits of other queries and weights."""

    @indexer_logits.mistake(cause, sentence)
    def formula(
        q: Tensor,
        weights: Tensor,
        k_cache: Tensor,
        k_scale_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start: Tensor,
    ) -> Tensor:
        paged = k_cache, k_scale_cache, block_table, seq_lens, query_start
        return selection.indexer_logits(*change(q, weights), *paged)


_mistake(
    "missing-relu",
    "Negative scores are not set to 0.",
    lambda q, w: (torch.cat([q, -q], 1), torch.cat([w, -w], 1)),
)
_mistake(
    "misordered-relu",
    "Scores are weighted before they are cut at 0.",
    lambda q, w: (q * w[..., None], torch.ones_like(w)),
)
_mistake(
    "misordered-relu",
    "The sum over the heads is cut at 0, and not each head's score.",
    lambda q, w: ((q * w[..., None]).sum(1, keepdim=True), torch.ones_like(w[:, :1])),
)
_mistake("unsigned-weights", "The weights lose their signs.", lambda q, w: (q, w.abs()))
_mistake(
    "dropped-heads",
    "Heads past the last multiple of 16 are left out.",
    lambda q, w: (q, w * (torch.arange(w.shape[1]) < w.shape[1] // 16 * 16)),
)
_mistake("dropped-heads", "Heads from 32 on are left out.", lambda q, w: (q[:, :32], w[:, :32]))
_mistake(
    "dropped-lanes",
    "Lanes from 64 on are left out.",
    lambda q, w: (q * (torch.arange(q.shape[2]) < 64), w),
)
