"""Round-robin context parallelism with torch.distributed, and its adapter.

Check it on 2, 3 and 4 processes with: oracle ranks --target examples/context_parallel.py
"""

import torch
import torch.distributed as dist
from torch.nn.functional import pad, scaled_dot_product_attention

import oracle


def gather_tokens(shard, tokens, group):
    """Token t is row t // ranks of rank t % ranks. A collective needs shards of one size."""
    ranks = dist.get_world_size(group)
    padded = pad(shard, (0, 0, 0, 0, 0, -(-tokens // ranks) - len(shard))).contiguous()
    shards = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(shards, padded, group)
    return torch.stack(shards, 1).flatten(0, 1)[:tokens]


@oracle.kernel("cp_attention", cp_mode="round_robin")
def attend(q, k, v, k_prefix, v_prefix, positions, tokens, group):
    keys = torch.cat([k_prefix, gather_tokens(k, tokens, group)])
    values = torch.cat([v_prefix, gather_tokens(v, tokens, group)])
    visible = positions[:, None] >= torch.arange(len(keys), device=q.device)
    by_head = (x.float().transpose(0, 1) for x in (q, keys, values))
    out = scaled_dot_product_attention(*by_head, attn_mask=visible, enable_gqa=True)
    return gather_tokens(out.transpose(0, 1).to(q.dtype), tokens, group)
