"""vLLM's TPU attention layer, over one cache with K at even heads and V at odd ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Unpack

import torch

from oracle.reference._checks import below, between, has_shape, not_negative, split_heads
from oracle.reference.cache import quantise, write_rows
from oracle.reference.dense import Attended
from oracle.reference.page_maths import TPU_LANES, round_up, tpu_max_slices
from oracle.reference.paged import paged_attention
from oracle.reference.tables import new_token_slots
from oracle.reference.variants import Features

if TYPE_CHECKING:
    from jaxtyping import Float, Int, Shaped
    from torch import Tensor

_CACHE_DTYPES = {
    "auto": None,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


class TpuSlices(NamedTuple):
    """Columns of (first slot, first row, length). Those from `num_slices` on mean nothing."""

    slices: Int[Tensor, "3 columns"]
    num_slices: int


class TpuBatch(NamedTuple):
    """A batch padded to fixed shapes: the entries after the first `num_seqs` may hold anything."""

    block_table: Int[Tensor, "max_seqs width"]
    seq_lens: Int[Tensor, " max_seqs"]
    query_start: Int[Tensor, " max_seqs+1"]
    num_seqs: int


def tpu_cache_dtype(name: str) -> torch.dtype | None:
    """The dtype that vLLM's `kv_cache_dtype` quantises to: None for "auto", which does not."""
    if (key := name.strip().lower()) not in _CACHE_DTYPES:
        raise ValueError(f"name must be one of {', '.join(_CACHE_DTYPES)}; got {name!r}")
    return _CACHE_DTYPES[key]


def tpu_slices(batch: TpuBatch, page_size: int) -> TpuSlices:
    """One slice for each page that a sequence's new tokens touch: by sequence, then by page.

    The int32 columns are padded with zeros up to `tpu_max_slices`.
    """
    block_table, seq_lens, query_start = _unpadded(batch)
    tokens = int(query_start[-1])
    width = tpu_max_slices(tokens, len(batch.seq_lens), page_size)
    slots = new_token_slots(block_table, seq_lens, query_start, page_size=page_size, tokens=tokens)
    row = torch.arange(tokens, device=slots.device)
    first = row[(slots % page_size == 0) | torch.isin(row, query_start)]
    slices = torch.stack([slots[first], first, first.diff(append=row.new_tensor([tokens]))])
    return TpuSlices(torch.nn.functional.pad(slices, (0, width - len(first))).int(), len(first))


def tpu_cache_update(
    new_kv: Shaped[Tensor, "tokens heads lanes"],
    kv_cache: Shaped[Tensor, "pages page_size heads lanes"],
    slices: TpuSlices,
) -> Shaped[Tensor, "pages page_size heads lanes"]:
    """cache[slot + i] = new_kv[row + i] for i < length, for each slice, in a copy of the cache."""
    has_shape((3, None), slices=slices.slices)
    has_shape((None, *kv_cache.shape[2:]), new_kv=new_kv)
    between(0, slices.slices.shape[1], num_slices=slices.num_slices)
    used = slices.slices[:, : slices.num_slices].long()
    not_negative(slices=used)
    if (used[2] > kv_cache.shape[1]).any():
        raise ValueError(f"slices must be at most a page long; got {used.T.tolist()}")
    slot, row, length = used[:, :, None]
    step = torch.arange(kv_cache.shape[1], device=used.device)
    slots, rows = (slot + step)[step < length], (row + step)[step < length]
    below(len(new_kv), slices=rows)
    return write_rows(new_kv[rows], kv_cache, slots)


def tpu_cache_write(
    key: Float[Tensor, "tokens kv_heads head"],
    value: Float[Tensor, "tokens kv_heads head"],
    kv_cache: Shaped[Tensor, "pages page_size heads lanes"],
    slices: TpuSlices,
    *,
    scales: tuple[float, float] | None = None,
) -> Shaped[Tensor, "pages page_size heads lanes"]:
    """Quantise if there are `scales` for K and V, pad the lanes with 0, interleave, and update."""
    has_shape((None, None, None), key=key)
    has_shape(key.shape, value=value)
    tokens, kv_heads, head_size = key.shape
    has_shape((None, None, 2 * kv_heads, round_up(head_size, TPU_LANES)), kv_cache=kv_cache)
    if scales is not None:
        key = quantise(key, kv_cache.dtype, scales[0])
        value = quantise(value, kv_cache.dtype, scales[1])
    new_kv = kv_cache.new_zeros((tokens, *kv_cache.shape[2:]))
    new_kv[:, 0::2, :head_size], new_kv[:, 1::2, :head_size] = key, value
    return tpu_cache_update(new_kv, kv_cache, slices)


def tpu_ragged_attention(
    q: Float[Tensor, "max_tokens q_heads head"],
    kv_cache: Shaped[Tensor, "pages page_size heads lanes"],
    batch: TpuBatch,
    *,
    scales: tuple[float, float] | None = None,
    **features: Unpack[Features],
) -> Attended:
    """`paged_attention` of the first `num_seqs` sequences, reading only q's lanes of the cache."""
    has_shape((None, None, None, None), kv_cache=kv_cache)
    k, v = kv_cache[:, :, 0::2, : q.shape[-1]], kv_cache[:, :, 1::2, : q.shape[-1]]
    k_scale, v_scale = scales or (1.0, 1.0)
    return paged_attention(q, k, v, *_unpadded(batch), k_scale=k_scale, v_scale=v_scale, **features)


def tpu_attention_layer(
    q: Float[Tensor, "tokens q_width"],
    key: Float[Tensor, "tokens kv_width"],
    value: Float[Tensor, "tokens kv_width"],
    kv_cache: Shaped[Tensor, "pages page_size heads lanes"],
    batch: TpuBatch,
    slices: TpuSlices | None,
    *,
    head_size: int,
    scales: tuple[float, float] | None = None,
    **features: Unpack[Features],
) -> tuple[Float[Tensor, "tokens q_width"], Shaped[Tensor, "pages page_size heads lanes"]]:
    """Split the heads, write the new tokens, attend, join the heads; and the cache afterwards.

    `slices` is None for a layer that reads another layer's cache, and `scales` for one that does
    not quantise. A cache without elements, as in vLLM's memory profiling, gives ones.
    """
    if kv_cache.numel() == 0:
        return torch.ones_like(q).double(), kv_cache.clone()
    q, key, value = split_heads(head_size, q=q, key=key, value=value)
    if slices is None:
        written = kv_cache.clone()
    else:
        written = tpu_cache_write(key, value, kv_cache, slices, scales=scales)
    out = tpu_ragged_attention(q, written, batch, scales=scales, **features).out
    return out.flatten(1), written


def _unpadded(batch: TpuBatch) -> tuple[Tensor, Tensor, Tensor]:
    block_table, seq_lens, query_start, seqs = batch
    between(0, len(seq_lens), num_seqs=seqs)
    if query_start[0] != 0:
        raise ValueError(f"query_start must begin at 0; got {query_start[0]}")
    return block_table[:seqs], seq_lens[:seqs], query_start[: seqs + 1]
