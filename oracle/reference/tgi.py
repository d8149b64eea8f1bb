"""TGI's paged attention: x-packed caches, and its choice between the V1 and V2 kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Unpack

import torch

from oracle.reference._checks import at_least, has_shape
from oracle.reference.cache import cache_write
from oracle.reference.dense import Attended
from oracle.reference.indices import running_sum
from oracle.reference.layouts import CacheShape, from_layout, to_layout
from oracle.reference.page_maths import ceil_div
from oracle.reference.paged import paged_attention
from oracle.reference.variants import Features

if TYPE_CHECKING:
    from jaxtyping import Float, Int, Int32
    from torch import Tensor

_PARTITION_SIZE = 512


class V2Buffers(NamedTuple):
    """The shapes of the V2 kernel's scratch. `max_logits` is shaped like `exp_sums`."""

    exp_sums: tuple[int, int, int]
    tmp_output: tuple[int, int, int, int]


def tgi_cache_write(
    key: Float[Tensor, "tokens kv_heads head"],
    value: Float[Tensor, "tokens kv_heads head"],
    k_cache: Float[Tensor, "pages kv_heads groups page_size x"],
    v_cache: Float[Tensor, "pages kv_heads head page_size"],
    slots: Int[Tensor, " tokens"],
) -> list[Tensor]:
    """`cache_write` into x-packed caches."""
    return to_layout("x_packed", *cache_write(key, value, *_nhd(k_cache, v_cache), slots))


def tgi_decode(
    q: Float[Tensor, "seqs q_heads head"],
    k_cache: Float[Tensor, "pages kv_heads groups page_size x"],
    v_cache: Float[Tensor, "pages kv_heads head page_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    **features: Unpack[Features],
) -> Attended:
    """`paged_attention` of one query a sequence over x-packed caches: what V1 and V2 both give."""
    return paged_attention(q, *_nhd(k_cache, v_cache), block_table, seq_lens, **features)


def tgi_v2_buffers(
    seqs: int, q_heads: int, head_size: int, page_size: int, max_seq_len: int
) -> V2Buffers | None:
    """None where TGI takes V1: at most 8192 keys, and one partition or over 512 heads in all.

    Otherwise V2's buffers, for ceil(max_seq_len / 512) partitions of whole pages.
    """
    at_least(0, seqs=seqs, q_heads=q_heads, head_size=head_size, max_seq_len=max_seq_len)
    at_least(1, page_size=page_size)
    partitions = ceil_div(max_seq_len, _PARTITION_SIZE)
    if max_seq_len <= 8192 and (partitions == 1 or seqs * q_heads > 512):
        return None
    if _PARTITION_SIZE % page_size:
        raise ValueError(f"page_size must divide {_PARTITION_SIZE} for V2; got {page_size}")
    return V2Buffers((seqs, q_heads, partitions), (seqs, q_heads, partitions, head_size))


def tgi_flash_decoding_starts(
    seq_lens: Int[Tensor, " seqs"],
) -> tuple[Int32[Tensor, " seqs+1"], Int32[Tensor, " seqs+1"]]:
    """FlashAttention's `cu_seqlens_q` and `cu_seqlens_k` for one query a sequence."""
    return running_sum(torch.ones_like(seq_lens)), running_sum(seq_lens)


def _nhd(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor]:
    has_shape((None, None, None, None), v_cache=v_cache)
    pages, kv_heads, head_size, page_size = v_cache.shape
    shape = CacheShape(pages, page_size, kv_heads, head_size, v_cache.itemsize)
    return from_layout("x_packed", [k_cache, v_cache], shape)
