"""Paged attention for a ragged batch: prefill and decode, in any mixture.

Every form fills `out` and `lse`, and reads nothing back from the device, so a CUDA graph can hold
it. `max_seq_len` and `max_query_len` only choose the tiling: any lengths give the right answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.attention_kernels import attend
from oracle.targets.triton.common import (
    CACHE_DTYPES,
    DTYPES,
    PROMISES,
    is_aligned,
    lanes_for,
    overlapping,
    require_shapes,
    tiles_of,
)
from oracle.targets.triton.softmax import merge_splits
from oracle.targets.triton.tiling import Tiling, choose_tiling

__all__ = [
    "Tiling",
    "choose_tiling",
    "invariant_attention",
    "mla_attention",
    "paged_attention",
    "quantised_attention",
]

NO_WINDOW = 2**30
PAGED = (*PROMISES, "page_invariant")
Scratch = Callable[..., Tensor]


class Masks(NamedTuple):
    """The further masks, as `attend` takes them. What is None is not compiled in."""

    spans: Tensor | None = None
    span_count: int | None = None
    window_cuts_spans: int | None = None
    chunk_size: int | None = None
    lookback: int | None = None
    mask: Tensor | None = None
    mask_start: Tensor | None = None


NO_MASKS = Masks()


@kernel("paged_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PAGED)
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, causal: bool = True, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    k_scale: float = 1.0, v_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """Attention in the tiling that is fastest for the batch."""
    launch(
        q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * k_scale, v_scale, causal, window, softcap, alibi_slopes, sinks,
        scratch, max_seq_len, max_query_len,
    )  # fmt: skip


@kernel(
    "paged_attention",
    dtypes=DTYPES,
    cache_dtypes=CACHE_DTYPES,
    promises=[*PAGED, "batch_invariant", "chunk_invariant"],
)
def invariant_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor,
    scale: float, causal: bool = True, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    k_scale: float = 1.0, v_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """A query gets the same bits in any batch, and in any chunk of a prefill or as a decode."""
    launch(
        q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * k_scale, v_scale, causal, window, softcap, alibi_slopes, sinks,
    )  # fmt: skip


@kernel("paged_attention", cache_dtypes=CACHE_DTYPES[1:], promises=PAGED)
def quantised_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, causal: bool = True, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    q_scale: float = 1.0, k_scale: float = 1.0, v_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """`paged_attention` for queries that have 8 bits, as the cache has."""
    launch(
        q, k_cache, v_cache, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * q_scale * k_scale, v_scale, causal, window, softcap, alibi_slopes, sinks,
        scratch, max_seq_len, max_query_len,
    )  # fmt: skip


@kernel("mla_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=PAGED)
def mla_attention(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
    *,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, causal: bool = True, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    k_scale: float = 1.0, num_seqs: int | None = None,
) -> None:  # fmt: skip
    """A row of the cache is a key, and its first `out.shape[2]` lanes are the value."""
    require_shapes(kv_cache=(kv_cache, (-1, -1, -1)))
    launch(
        q, kv_cache[:, :, None], None, block_table, seq_lens, query_start, num_seqs, out, lse,
        scale * k_scale, k_scale, causal, window, softcap, alibi_slopes, sinks,
        scratch, max_seq_len, max_query_len,
    )  # fmt: skip


def launch(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None,
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor, num_seqs: int | None,
    out: Tensor, lse: Tensor,
    scale: float, v_scale: float, causal: bool, window: int | None, softcap: float | None,
    alibi_slopes: Tensor | None, sinks: Tensor | None,
    scratch: Scratch | None = None, max_seq_len: int = 0, max_query_len: int = 0,
    masks: Masks = NO_MASKS,
) -> None:  # fmt: skip
    """Without `v_cache` this is MLA. Without `scratch` every batch gets the same tiling."""
    latent = v_cache is None
    if v_cache is None:
        v_cache = k_cache[..., : out.shape[-1]]
    require_shapes(v_cache=(v_cache, (-1, *k_cache.shape[1:3], -1)))
    require_heads(q, k_cache, v_cache.shape[-1], out, lse, alibi_slopes=alibi_slopes, sinks=sinks)
    seqs = len(seq_lens) if num_seqs is None else num_seqs
    require_batch(block_table, seq_lens, query_start, seqs, window)
    (tokens, q_heads, head_size), (_, page_size, kv_heads, _) = out.shape, k_cache.shape
    if tokens == 0 or seqs == 0:
        return
    group, lanes, tail = q_heads // kv_heads, lanes_for(head_size), q.shape[2] - head_size
    window = min(window or NO_WINDOW, NO_WINDOW)
    # float32 gains little from wide loads, so it is spared a second compilation.
    aligned = out.itemsize == 2 and is_aligned(q, k_cache, k_cache[..., -tail:], v_cache, out)
    tiling = choose_tiling(
        q, kv_heads, max_query_len, min(max_seq_len, window),
        tail=tail, latent=latent, aligned=aligned, invariant=scratch is None,
        codes=k_cache.itemsize == 1,
    )  # fmt: skip
    states = [lse] * 3  # stand-ins that are never written
    if scratch and tiling.splits > 1:
        states = split_states(scratch, (tokens, q_heads, tiling.splits), lanes)
        aligned &= is_aligned(states[0])
    results = (
        *(*states, tiling.splits, query_start, seqs),
        *(out, *out.stride()[:2], lse, *lse.stride(), sinks, float(v_scale)),
    )
    both = {"HEAD": head_size, "LANES": lanes, "ALIGNED": aligned, **overlapping(q.device)}
    attend[tiling.tiles(tokens, seqs, group) * kv_heads, tiling.splits](
        q, *q.stride()[:2], *with_strides(k_cache), *with_strides(v_cache),
        block_table, block_table.stride(0), seq_lens, kv_heads,
        float(scale), int(causal), window, float(softcap) if softcap else None, alibi_slopes,
        *masks, *results, **both, TAIL=tail, TAIL_LANES=lanes_for(tail), LATENT=latent,
        PAGE=page_size, GROUP=group, ROWS=tiling.rows, SLACK=tiling.slack(group), KEYS=tiling.keys,
        SCALE_LATE=bool(scale > 0 and not softcap and alibi_slopes is None),
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip
    if tiling.splits > 1:
        rows, splits = tiling.merge_tile()
        merge_splits[(tiles_of(q, rows),)](
            *results, tokens, q_heads, **both, ROWS=rows, SPLITS=splits
        )


def with_strides(cache: Tensor) -> tuple[Tensor | int, ...]:
    """The stride of a page is in bytes, and those of a row and a head in elements."""
    return cache, cache.stride(0) * cache.itemsize, *cache.stride()[1:3]


def split_states(scratch: Scratch, shape: tuple[int, ...], lanes: int) -> list[Tensor]:
    shapes = {"totals": (*shape, lanes), "peaks": shape, "masses": shape}
    return [scratch(name, size, torch.float32) for name, size in shapes.items()]


def require_heads(
    q: Tensor, k_cache: Tensor, value_size: int, out: Tensor, lse: Tensor, **per_head: Tensor | None
) -> None:
    require_shapes(
        q=(q, (-1, -1, -1)),
        k_cache=(k_cache, (-1, -1, -1, q.shape[-1])),
        out=(out, (*q.shape[:2], value_size)),
        **{name: (x, q.shape[1:2]) for name, x in per_head.items()},
    )
    if value_size > q.shape[-1]:
        raise UsageError(f"values of {value_size} are wider than the keys, of {q.shape[-1]}")
    if lse.shape != q.shape[:2]:
        raise UsageError(f"lse must have shape {list(q.shape[:2])}, not {list(lse.shape)}")
    if k_cache.shape[2] == 0 or q.shape[1] % k_cache.shape[2]:
        raise UsageError(f"{k_cache.shape[2]} KV heads do not divide {q.shape[1]} query heads")


def require_batch(
    block_table: Tensor, seq_lens: Tensor, query_start: Tensor, seqs: int, window: int | None
) -> None:
    if not 0 <= seqs <= len(seq_lens):
        raise UsageError(f"num_seqs must be from 0 to {len(seq_lens)}, not {seqs}")
    if (window or 0) < 0:
        raise UsageError(f"window must be None or a count of keys, not {window}")
    require_shapes(
        seq_lens=(seq_lens, (-1,)),
        block_table=(block_table[:seqs], (seqs, -1)),
        query_start=(query_start[: seqs + 1], (seqs + 1,)),
    )
