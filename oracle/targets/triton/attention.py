"""Paged attention for a ragged batch: prefill and decode, in any mixture."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.triton.attention_kernels import attend, merge_splits
from oracle.targets.triton.common import CACHE_DTYPES, DTYPES, is_aligned, lanes_for

NO_WINDOW = 2**30
PROGRAMS_TO_FILL_A_GPU = 256
MAX_SPLITS = 32
MIN_KEYS_PER_SPLIT = 128


class Tiling(NamedTuple):
    """How the work is cut up. It changes the speed and the rounding, and nothing else."""

    rows: int  # pairs of a query and a head in one program
    keys: int  # keys in one step of its loop
    splits: int  # programs that share the keys of the same rows
    warps: int = 4
    stages: int = 3


def choose_tiling(q: Tensor, kv_heads: int, max_query_len: int, max_keys: int) -> Tiling:
    """Split the context only for a decode batch that is too small to fill the GPU."""
    tokens, _, head_size = q.shape
    splits = 1
    if max_query_len == 1:
        wanted = triton.cdiv(PROGRAMS_TO_FILL_A_GPU, tokens * kv_heads)
        splits = max(1, min(wanted, triton.cdiv(max_keys, MIN_KEYS_PER_SPLIT), MAX_SPLITS))
    if q.dtype == torch.float32:  # exact products use no tensor core, and unroll into long code
        return Tiling(16, 32 if head_size <= 128 else 16, splits, warps=8, stages=2)
    return Tiling(16 if splits > 1 else 64, 64 if head_size <= 128 else 32, splits)


@kernel("paged_attention", dtypes=DTYPES, cache_dtypes=CACHE_DTYPES, promises=["deterministic"])
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    scratch: Callable[..., Tensor],
    max_seq_len: int,
    max_query_len: int,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out` and `lse`. Nothing is read back from the device, so a CUDA graph can hold this.

    `max_seq_len` and `max_query_len` only choose the tiling: any lengths give the right answer.
    """
    (tokens, q_heads, head_size), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    if tokens == 0:
        return
    group, lanes, window = (
        q_heads // kv_heads,
        lanes_for(head_size),
        min(window or NO_WINDOW, NO_WINDOW),
    )
    tiling = choose_tiling(q, kv_heads, max_query_len, min(max_seq_len, window))
    states: list[Tensor | None] = [None] * 3
    if tiling.splits > 1:
        shape = tokens, q_heads, tiling.splits
        shapes = {"totals": (*shape, lanes), "peaks": shape, "masses": shape}
        states = [scratch(name, size, torch.float32) for name, size in shapes.items()]
    results = out, *out.stride()[:2], lse, *lse.stride(), sinks, float(v_scale)
    aligned = is_aligned(q, k_cache, v_cache, out, *(x for x in states[:1] if x is not None))
    sizes = {"HEAD": head_size, "LANES": lanes, "ALIGNED": aligned}

    # Each sequence may end in a tile that is not full, which is at most one more for each.
    tiles = tokens * group // tiling.rows + len(seq_lens)
    attend[tiles, kv_heads, tiling.splits](
        *(q, *q.stride()[:2]),
        *(k_cache, *k_cache.stride()[:3]),
        *(v_cache, *v_cache.stride()[:3]),
        *(block_table, block_table.stride(0), seq_lens, query_start, len(seq_lens)),
        *(float(scale * k_scale), int(causal), window, softcap and float(softcap), alibi_slopes),
        *states,
        *results,
        **sizes,
        PAGE=page_size,
        GROUP=group,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if tiling.splits > 1:
        rows = max(1, 512 // lanes)
        merge_splits[tokens, triton.cdiv(q_heads, rows)](
            *states,
            q_heads,
            tiling.splits,
            *results,
            **sizes,
            ROWS=rows,
            SPLITS=MAX_SPLITS,
            num_warps=8,
        )
