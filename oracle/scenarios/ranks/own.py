"""Our own context parallelism: gather K and V, attend from the shard, gather the output."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from oracle.declare import DTYPES, kernel

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # q, k, v and q's positions


@kernel("cp_all_gather", dtypes=DTYPES)
def all_gather(x: Tensor, shard_lens: list[int], cp_mode: str) -> Tensor:
    """Every rank's rows, in the order of their tokens. A collective needs shards of one size."""
    ranks, tokens = len(shard_lens), sum(shard_lens)
    padded = torch.cat([x, x.new_zeros(max(shard_lens) - len(x), *x.shape[1:])])
    shards = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(shards, padded)
    if cp_mode == "round_robin":
        return torch.stack(shards, 1).flatten(0, 1)[:tokens]
    size, longer = divmod(tokens, 2 * ranks)
    cuts = [size + (rank < longer) for rank in range(ranks)]
    early = [shard[:cut] for shard, cut in zip(shards, cuts, strict=True)]
    late = [shard[cut:end] for shard, cut, end in zip(shards, cuts, shard_lens, strict=True)]
    return torch.cat(early + late[::-1])


def around(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    positions: Tensor,
    shard_lens: list[int],
    cp_mode: str,
) -> Tensor:
    """Context parallelism around any attention of one process."""
    keys = torch.cat([k_prefix, all_gather(k, shard_lens, cp_mode)])
    values = torch.cat([v_prefix, all_gather(v, shard_lens, cp_mode)])
    out = attend(q, keys, values, positions) if len(q) else q
    return all_gather(out, shard_lens, cp_mode)


@kernel("cp_attention", dtypes=DTYPES)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    positions: Tensor,
    shard_lens: list[int],
    cp_mode: str,
    scale: float,
) -> Tensor:
    """Around plain attention in float32."""

    def attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        later = torch.arange(len(k), device=q.device) > positions[:, None]
        logits = (scale * torch.einsum("qhd,khd->hqk", q.float(), k)).masked_fill(later, -math.inf)
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v).to(q.dtype)

    return around(attend, q, k, v, k_prefix, v_prefix, positions, shard_lens, cp_mode)
