"""OpenVINO's paged attention: its metadata, its write-then-attend op, and its uint8 cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

import torch

from oracle.reference._checks import has_shape, not_negative, split_heads
from oracle.reference.cache import copy_pages
from oracle.reference.tables import from_csr_table, to_csr_table
from oracle.reference.variants import Features, write_attention

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Int32, UInt8
    from torch import Tensor


class OpenVinoMetadata(NamedTuple):
    """A batch as OpenVINO takes it. Unlike `seq_lens`, `past_lens` leaves the new tokens out."""

    past_lens: Int32[Tensor, " seqs"]
    subsequence_begins: Int32[Tensor, " seqs+1"]
    block_indices: Int32[Tensor, " pages"]
    block_indices_begins: Int32[Tensor, " seqs+1"]
    max_context_len: Int32[Tensor, ""]


def to_openvino_metadata(
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"],
    page_size: int,
) -> OpenVinoMetadata:
    """past_lens = seq_lens - query lengths, and the block table without its padding."""
    has_shape((len(seq_lens) + 1,), query_start=query_start)
    query_lens = query_start.diff()
    if (query_lens < 0).any() or (query_lens > seq_lens).any():
        raise ValueError(f"query_start must rise by 0 to seq_lens; got {query_start.tolist()}")
    begins, pages = to_csr_table(block_table, seq_lens, page_size)
    longest = begins.new_tensor(max(seq_lens.tolist(), default=0))
    past_lens = (seq_lens - query_lens).int()
    return OpenVinoMetadata(past_lens, query_start.int().clone(), pages, begins, longest)


def from_openvino_metadata(metadata: OpenVinoMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """(block_table, seq_lens, query_start), with the table padded by page 0."""
    past_lens, query_start, pages, begins, _ = metadata
    has_shape((len(past_lens) + 1,), subsequence_begins=query_start, block_indices_begins=begins)
    not_negative(past_lens=past_lens)
    return from_csr_table(begins, pages), past_lens + query_start.diff(), query_start.clone()


def openvino_attention(
    q: Float[Tensor, "tokens q_width"],
    key: Float[Tensor, "tokens kv_width"],
    value: Float[Tensor, "tokens kv_width"],
    k_cache: Float[Tensor, "pages kv_heads page_size head"],
    v_cache: Float[Tensor, "pages kv_heads page_size head"],
    metadata: OpenVinoMetadata,
    **features: Unpack[Features],
) -> tuple[Float64[Tensor, "tokens q_width"], Tensor, Tensor]:
    """`write_attention` over HND caches, with each token's heads side by side."""
    has_shape((None, None, None, None), k_cache=k_cache, v_cache=v_cache)
    q, key, value = split_heads(k_cache.shape[3], q=q, key=key, value=value)
    caches = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    batch = from_openvino_metadata(metadata)
    attended, k, v = write_attention(q, key, value, *caches, *batch, **features)
    return attended.out.flatten(1), k.transpose(1, 2), v.transpose(1, 2)


def copy_layer_pages(
    layers: Sequence[tuple[Tensor, Tensor]], pairs: Int[Tensor, "n 2"] | Sequence[Sequence[int]]
) -> list[tuple[Tensor, Tensor]]:
    """`copy_pages` within the K cache and within the V cache of every layer."""
    return [(copy_pages(k, k, pairs), copy_pages(v, v, pairs)) for k, v in layers]


def to_openvino_u8(x: Float[Tensor, "*rows head"]) -> UInt8[Tensor, "*rows bytes"]:
    """A float32 scale and zero point, then the codes round(x / scale + zero), ties to even.

    In each row, scale = (max - min) / 255, or 1e-4 if those are equal, and zero = -min / scale.
    """
    x = x.float()
    low, high = x.aminmax(dim=-1, keepdim=True)
    scale = torch.where(high > low, (high - low) / x.new_tensor(255), 1e-4)
    zero = -low / scale
    codes = (x / scale + zero).round().clamp(0, 255).to(torch.uint8)
    return torch.cat([scale.view(torch.uint8), zero.view(torch.uint8), codes], -1)


def from_openvino_u8(rows: UInt8[Tensor, "*rows bytes"]) -> Float64[Tensor, "*rows head"]:
    """x = (code - zero) scale."""
    if rows.dtype != torch.uint8 or rows.shape[-1] <= 8:
        raise ValueError(
            "rows must be uint8, with 8 bytes of scale and zero point before the codes"
        )
    header = rows[..., :8].clone(memory_format=torch.contiguous_format).view(torch.float32)
    scale, zero = header.double().split(1, -1)
    return (rows[..., 8:] - zero) * scale
