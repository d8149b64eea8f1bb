"""Attention in its other forms: with its write, latent, top-k sparse, and unpaged."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

import torch

from oracle.reference._checks import below, between, has_shape
from oracle.reference.cache import Scale, cache_write, dequantise
from oracle.reference.dense import Attended, attention
from oracle.reference.paged import nothing_attended, paged_attention, read_sequence
from oracle.reference.tables import new_token_slots, query_rows

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped
    from torch import Tensor


class Features(TypedDict, total=False):
    """The options of `attention` that every form passes on."""

    scale: float | None
    causal: bool
    window: int | None
    softcap: float | None
    alibi_slopes: Float[Tensor, " q_heads"] | None
    sinks: Float[Tensor, " q_heads"] | None
    kv_head_mapping: Int[Tensor, " q_heads"] | None
    chunk_size: int | None
    lookback: int


def write_attention(
    q: Shaped[Tensor, "tokens q_heads head"],
    key: Float[Tensor, "tokens kv_heads head"],
    value: Float[Tensor, "tokens kv_heads value_size"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    *,
    q_scale: Scale = 1.0,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    **features: Unpack[Features],
) -> tuple[Attended, Tensor, Tensor]:
    """`cache_write` at each sequence's last positions, then `paged_attention`; and the new caches.

    `seq_lens` counts the new tokens. Attention reads them as they were stored, quantised.
    """
    batch = block_table, seq_lens, query_start
    slots = new_token_slots(*batch, page_size=k_cache.shape[1], tokens=len(q))
    k, v = cache_write(key, value, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
    attended = paged_attention(
        q, k, v, *batch, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, **features
    )
    return attended, k, v


def mla_attention(
    q: Shaped[Tensor, "tokens q_heads width"],
    kv_cache: Shaped[Tensor, "pages page_size width"],
    block_table: Int[Tensor, "seqs table_width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    *,
    value_size: int,
    topk_indices: Int[Tensor, "tokens k"] | None = None,
    q_scale: Scale = 1.0,
    kv_scale: Scale = 1.0,
    **features: Unpack[Features],
) -> Attended:
    """`paged_attention` with one KV head, where k = a cache row and v = k[:value_size].

    This is the absorbed form of latent attention: DeepSeek's rows are 512 latent and 64 rotary
    lanes. Pass the model's `scale`, which comes from its unabsorbed head size, not from `width`.
    With `topk_indices` it is `sparse_attention` on the same rows.
    """
    has_shape((None, None, q.shape[-1]), kv_cache=kv_cache)
    between(1, q.shape[-1], value_size=value_size)
    k, v = kv_cache[:, :, None], kv_cache[:, :, None, :value_size]
    batch = block_table, seq_lens, query_start
    attend = partial(paged_attention)
    if topk_indices is not None:
        attend = partial(sparse_attention, topk_indices=topk_indices)
    return attend(q, k, v, *batch, q_scale=q_scale, k_scale=kv_scale, v_scale=kv_scale, **features)


def sparse_attention(
    q: Shaped[Tensor, "tokens q_heads head"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    *,
    topk_indices: Int[Tensor, "tokens k"],
    q_scale: Scale = 1.0,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    **features: Unpack[Features],
) -> Attended:
    """`paged_attention` where query t sees only the positions topk_indices[t] of its sequence.

    They are distinct, in any order, and shared by all heads. A negative one names no key.
    """
    has_shape((len(q), None), topk_indices=topk_indices)
    has_shape((len(seq_lens), None), block_table=block_table)
    q = dequantise(q, q_scale)
    result = nothing_attended(q, v_cache.shape[3])
    for s, rows in enumerate(query_rows(query_start, len(seq_lens), len(q))):
        k = read_sequence(k_cache, block_table[s], int(seq_lens[s]), k_scale)
        v = read_sequence(v_cache, block_table[s], int(seq_lens[s]), v_scale)
        selected = selected_keys(topk_indices[rows], len(k))
        result.out[rows], result.lse[rows] = attention(q[rows], k, v, selected=selected, **features)
    return result


def selected_keys(
    topk_indices: Int[Tensor, "queries k"], keys: int
) -> Bool[Tensor, "queries keys"]:
    """selected[t, j] says whether j is among topk_indices[t]."""
    query, column = torch.where(topk_indices >= 0)
    below(keys, topk_indices=topk_indices[query, column])
    selected = topk_indices.new_zeros((len(topk_indices), keys), dtype=torch.bool)
    selected[query, topk_indices[query, column]] = True
    if selected.sum() < len(query):
        raise ValueError("topk_indices must not name a key twice for one query")
    return selected


def unpaged_attention(
    q: Shaped[Tensor, "tokens q_heads head"],
    k: Shaped[Tensor, "keys kv_heads head"],
    v: Shaped[Tensor, "keys kv_heads value_size"],
    key_start: Int[Tensor, " seqs+1"],
    query_start: Int[Tensor, " seqs+1"] | None = None,
    *,
    q_scale: Scale = 1.0,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    **features: Unpack[Features],
) -> Attended:
    """`paged_attention` where the keys of sequence s are rows key_start[s]:key_start[s + 1]."""
    starts = key_start.tolist()
    if sorted([0, *starts, len(k)]) != [0, *starts, len(k)]:
        raise ValueError(f"key_start must rise within the {len(k)} rows of k; got {starts}")
    q = dequantise(q, q_scale)
    k, v = dequantise(k, k_scale), dequantise(v, v_scale)
    result = nothing_attended(q, v.shape[2])
    for s, rows in enumerate(query_rows(query_start, len(starts) - 1, len(q))):
        keys = slice(starts[s], starts[s + 1])
        result.out[rows], result.lse[rows] = attention(q[rows], k[keys], v[keys], **features)
    return result


def window_from(convention: Literal["size", "left", "sglang"], value: int | None) -> int | None:
    """Our `window`, the keys seen with the query's own, from an engine's argument.

    "size" (vLLM, JAX, OpenVINO) is ours, with 0 for off. "left" (FlashAttention, FlashInfer)
    leaves the query's key out, with -1 for off. "sglang" leaves it out too, but 0 is also off.
    """
    conventions = {"size": (1, 0), "left": (0, 1), "sglang": (1, 1)}
    if convention not in conventions:
        raise ValueError(f"convention must be one of {', '.join(conventions)}; got {convention!r}")
    least, own_key = conventions[convention]
    return None if value is None or value < least else value + own_key
