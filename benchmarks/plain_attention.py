"""Paged attention as anyone would first write it in torch, and the same with a gross fault."""

import math

import torch
from torch import Tensor

import oracle


@oracle.kernel("paged_attention")
def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    out, starts = torch.zeros_like(q), query_start.tolist()
    page_size, group = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    for s, length in enumerate(seq_lens.tolist()):
        rows, new = slice(starts[s], starts[s + 1]), starts[s + 1] - starts[s]
        if not new or not length:
            continue
        keys = torch.arange(max(length - new + 1 - (window or length), 0), length, device=q.device)
        slots = block_table[s, keys // page_size].long(), keys % page_size
        k, v = (cache[slots].float().repeat_interleave(group, 1) for cache in (k_cache, v_cache))
        z = torch.einsum("qhd,khd->hqk", q[rows].float(), k) * scale
        z = softcap * torch.tanh(z / softcap) if softcap else z
        behind = torch.arange(length - new, length, device=q.device)[:, None] - keys
        z = z.masked_fill((behind < 0) | (behind >= (window or length)), -math.inf)
        out[rows] = torch.einsum("hqk,khd->qhd", z.softmax(-1), v)
    return out


@oracle.kernel("paged_attention")
def unscaled(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
) -> Tensor:
    return attend(q, k_cache, v_cache, block_table, seq_lens, query_start, 1.0, None, None)
