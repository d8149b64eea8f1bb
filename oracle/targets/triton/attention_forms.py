"""Paged attention under further masks, and with narrow values. The device code is the same."""

import torch
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.attention import NO_MASKS, PAGED, Masks, Scratch, launch
from oracle.targets.triton.common import CACHE_DTYPES, DTYPES, require_shapes


@kernel("paged_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PAGED)
def masked_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, window: int | None = None, softcap: float | None = None,
    spans: Tensor | None = None, window_cuts_spans: bool = False,
    chunk_size: int | None = None, lookback: int = 0,
    mask: Tensor | None = None, mask_start: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0, v_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """`paged_attention` with spans, in chunks, or under a custom mask: one of them at a time."""
    seqs, masks = len(seq_lens), NO_MASKS
    if (spans is not None or bool(window)) + (chunk_size is not None) + (mask is not None) > 1:
        raise UsageError("chunk_size and mask go with no window, no spans, and not with each other")
    if spans is not None and spans.numel():
        require_shapes(spans=(spans, (seqs, -1, 2)))
        masks = Masks(spans.contiguous(), spans.shape[1], int(window_cuts_spans))
    if chunk_size is not None:
        if chunk_size < 1 or not 0 <= lookback * chunk_size < 2**31:
            raise UsageError(f"chunks of {chunk_size} with a lookback of {lookback} are impossible")
        masks = Masks(chunk_size=chunk_size, lookback=lookback)
    if mask is not None:
        if mask_start is None or mask.itemsize != 1:
            raise UsageError("mask must be a tensor of bools, and needs mask_start")
        require_shapes(mask=(mask, (-1,)), mask_start=(mask_start, (seqs + 1,)))
        masks = Masks(mask=mask.view(torch.uint8), mask_start=mask_start)
    launch(
        q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * k_scale, v_scale, mask is None, window, softcap, None, sinks,
        scratch, max_seq_len, max_query_len, masks,
    )  # fmt: skip


@kernel("paged_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PAGED)
def narrow_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    value_size: int, scale: float, window: int | None = None, sinks: Tensor | None = None,
    k_scale: float = 1.0, v_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """`paged_attention` where the heads of V and of `out` may be narrower than those of K."""
    require_shapes(v_cache=(v_cache, (-1, -1, -1, value_size)))
    launch(
        q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * k_scale, v_scale, True, window, None, None, sinks,
        scratch, max_seq_len, max_query_len,
    )  # fmt: skip
