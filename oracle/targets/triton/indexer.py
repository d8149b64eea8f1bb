"""The logits of DeepSeek's indexer, from a paged 8-bit cache."""

import triton.language as tl
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.common import (
    PROMISES,
    chip_of,
    is_aligned,
    lanes_for,
    load_rows,
    require_shapes,
    unspecialised_jit,
)
from oracle.targets.triton.slots import sequence_of


@kernel("indexer_logits", promises=PROMISES)
def indexer_logits(
    q: Tensor, weights: Tensor, k_cache: Tensor, k_scale_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor, *, out: Tensor,
) -> None:  # fmt: skip
    """Fill each row of `out` up to its token's position."""
    require_shapes(q=(q, (-1, -1, -1)), seq_lens=(seq_lens, (-1,)))
    (tokens, heads, head), seqs = q.shape, len(seq_lens)
    require_shapes(
        weights=(weights, (tokens, heads)),
        k_cache=(k_cache, (-1, -1, head)),
        k_scale_cache=(k_scale_cache, k_cache.shape[:2]),
        block_table=(block_table, (seqs, -1)),
        query_start=(query_start, (seqs + 1,)),
        out=(out, (tokens, -1)),
    )
    chip = chip_of(q.device)
    keys = chip.tile_elements // 16
    splits = max(min(-(-out.shape[1] // keys), 4 * chip.processors // max(tokens, 1)), 1)
    score_keys[(tokens, splits)](
        q, *q.stride()[:2], weights, weights.stride(0),
        k_cache, *k_cache.stride()[:2], k_scale_cache, k_scale_cache.stride(0), k_cache.shape[1],
        block_table, block_table.stride(0), seq_lens, query_start, seqs, seqs.bit_length(),
        out, out.stride(0), out.shape[1], heads,
        HEADS=lanes_for(heads), HEAD=head, LANES=lanes_for(head), KEYS=keys,
        ALIGNED=is_aligned(q, k_cache),
    )  # fmt: skip


@unspecialised_jit
def score_keys(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    weights: tl.tensor, weights_stride: tl.int64,
    k: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64,
    scales: tl.tensor, scales_stride: tl.int64, page_size: tl.int32,
    table: tl.tensor, table_stride: tl.int64, seq_lens: tl.tensor, query_start: tl.tensor,
    seqs: tl.int32, seq_bits: tl.int32,
    out: tl.tensor, out_stride: tl.int64, columns: tl.int32, heads: tl.int32,
    HEADS: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one token, and its share of the tiles of keys.

    The operands are widened to float16, since the sums of an 8-bit dot keep only about 14 bits.
    """
    token, head = tl.program_id(0), tl.arange(0, HEADS)
    seq = tl.minimum(sequence_of(token, query_start, seqs, seq_bits), seqs - 1)
    later = tl.load(query_start + seq + 1) - token - 1  # negative for a row of padding
    seen = tl.where(later < 0, 0, tl.minimum(tl.load(seq_lens + seq) - later, columns))
    q += token * q_token_stride + head * q_head_stride
    queries = load_rows(q, head < heads, HEAD, LANES, ALIGNED).to(tl.float16)
    weight = tl.load(weights + token * weights_stride + head, head < heads, other=0.0)
    for first in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        position = first + tl.arange(0, KEYS)
        live, row = position < seen, position % page_size
        page = tl.load(table + seq * table_stride + position // page_size, live, other=0)
        keys = load_rows(k + page * k_page_stride + row * k_row_stride, live, HEAD, LANES, ALIGNED)
        scores = tl.maximum(tl.dot(keys.to(tl.float16), tl.trans(queries)), 0.0)
        scale = tl.load(scales + page * scales_stride + row, live, other=0.0)
        logits = scale * tl.sum(scores * weight[None, :], 1)
        tl.store(out + token * out_stride + position, logits, live)
