"""Collectives with planted faults, and a few unusual ones that are right."""

import ipaddress
import os
import time

import psutil
import torch
import torch.distributed as dist

import oracle
from oracle.scenarios.ranks import own
from tests import support

SMALL = {"device": "cpu", "heads": [(4, 2)], "head_sizes": [32]}
gather = oracle.kernel("cp_all_gather", **SMALL)


def unpadded(x, ranks):
    shards = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(shards, x)
    return torch.stack(shards, 1).flatten(0, 1)


forgets_to_pad = gather(unpadded)
on_gpus = oracle.kernel("cp_all_gather", device="cuda")(unpadded)
needs_even_shards = oracle.kernel("cp_all_gather", **SMALL, assumes=["even_shards"])(unpadded)


@oracle.kernel("cp_all_gather", **SMALL, cp_mode="zigzag")
def in_rank_order(x, shard_lens):
    shards = [None] * len(shard_lens)
    dist.all_gather_object(shards, x)
    return torch.cat(shards)


@oracle.kernel("cp_attention", **SMALL)
def forgets_the_prefix(q, k, v, k_prefix, v_prefix, positions, shard_lens, cp_mode):
    local = positions - len(k_prefix)
    return own.attention(q, k, v, k_prefix, v_prefix, local, shard_lens, cp_mode, 32**-0.5)


@gather
def stays_on_loopback(x, shard_lens):
    sockets = psutil.Process().net_connections("inet")
    assert sockets
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
    return own.all_gather(x, shard_lens, "round_robin")


@gather
def exits(x, rank, shard_lens):
    if rank == 1:
        os._exit(3)
    return own.all_gather(x, shard_lens, "round_robin")


@gather
def raises_when_empty(x, shard_lens):
    x[0]
    return own.all_gather(x, shard_lens, "round_robin")


@gather
def sleeps(x, rank, shard_lens):
    if rank == 1:
        time.sleep(600)
    return own.all_gather(x, shard_lens, "round_robin")


@gather
def leaves_early(x, rank, tokens, shard_lens):
    if rank == 0:
        return x.new_zeros(tokens, *x.shape[1:])
    return own.all_gather(x, shard_lens, "round_robin")


@gather
def deadlocks(x, rank):
    dist.recv(torch.empty_like(x), 1 - rank)


@gather
def refuses_on_one_rank(x, shard_lens):
    if not len(x):
        raise oracle.Unsupported("no tokens")
    return own.all_gather(x, shard_lens, "round_robin")


@oracle.kernel("cp_all_gather", **SMALL)
def misnames(x, rnak):
    return x


@oracle.kernel("paged_attention", **SMALL)
def paged(q, k_cache, v_cache, block_table, seq_lens, query_start, window):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start, window=window)


@oracle.kernel("paged_attention", **SMALL)
def paged_without_mask(q, k_cache, v_cache, block_table, seq_lens, query_start):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start, causal=False)
