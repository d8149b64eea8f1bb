"""The checked arguments of an attention call, as the structs of batch.cuh."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from oracle.declare import UsageError, dtype_name
from oracle.targets.cuda.common import caches, expect, expect_dense

DTYPES = ("bfloat16", "float16")
NO_WINDOW = 2**31 - 1


class Batch(NamedTuple):
    block_table: Tensor
    table_stride: int
    seq_lens: Tensor
    query_start: Tensor | None
    seqs: int
    tokens: int
    q_heads: int
    kv_heads: int
    window: int


class Formula(NamedTuple):
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    scale: float
    softcap: float
    v_scale: float
    eps: float


class Call:
    """`value_size` is that of a head of `out`, where it is narrower than the cache's."""

    def __init__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        formula: Formula, out: Tensor, lse: Tensor | None = None,
        *,
        query_start: Tensor | None = None, window: int | None = None, x_packed: bool = False,
        value_size: int | None = None, max_seq_len: int = 0, max_query_len: int | None = None,
    ) -> None:  # fmt: skip
        expect("q", q, (None, None, None), DTYPES)
        tokens, q_heads, head_size = q.shape
        self.cache = caches(k_cache, v_cache, q, x_packed=x_packed)
        kv_heads = self.cache.heads
        if q_heads % kv_heads:
            raise UsageError(f"{kv_heads} KV heads do not divide {q_heads} query heads")
        if window is not None and window < 1:
            raise UsageError(f"window must be None or at least 1, not {window}")
        expect("seq_lens", seq_lens, [tokens if query_start is None else None], ["int32"])
        seqs = len(seq_lens)
        expect("block_table", block_table, (seqs, None), ["int32"])
        expect("query_start", query_start, [seqs + 1], ["int32"])
        expect("alibi_slopes", formula.alibi_slopes, [q_heads], ["float32"])
        expect("sinks", formula.sinks, [q_heads], ["float32"])
        expect("out", out, (tokens, q_heads, value_size or head_size), [dtype_name(q.dtype)])
        expect_dense("lse", lse, (tokens, q_heads), "float32")

        self.q, self.k_cache, self.v_cache, self.out, self.lse = q, k_cache, v_cache, out, lse
        self.formula = Formula(*formula[:2], *map(float, formula[2:]))
        self.batch = Batch(
            *(block_table, block_table.stride(0), seq_lens, query_start),
            *(seqs, tokens, q_heads, kv_heads, min(window or NO_WINDOW, NO_WINDOW)),
        )
        self.group = q_heads // kv_heads
        # The most queries of a sequence, and the most keys that a few of them see, to plan for.
        self.queries = 1 if query_start is None else max(min(max_query_len or tokens, tokens), 1)
        self.keys = max(min(max_seq_len, self.batch.window), 1)
