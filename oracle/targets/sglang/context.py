"""SGLang's context parallelism."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes.stand_ins.sglang import as_rank
from oracle.targets.sglang.common import release

CP = "sglang.srt.layers.cp"
interleave = release.entry("InterleaveCPStrategy", f"{CP}.interleave")
to_sequence_order = release.entry("cp_interleave_to_sequence_order", f"{CP}.interleave")
zigzag = release.entry("ZigzagCPStrategy", f"{CP}.zigzag")


def shard(strategy: Callable[[int], Any], x: Tensor, rank: int, ranks: int) -> Tensor:
    with as_rank(rank, ranks):
        plan = strategy(ranks)
        batch = SimpleNamespace(attn_cp_metadata=plan.build_metadata(len(x), None))
        return plan.shard_hidden_states(x, batch)


cp_split = kernel("cp_split")(functools.partial(shard, interleave))
zigzag_split = kernel("cp_split", cp_mode="zigzag")(functools.partial(shard, zigzag))


@kernel("cp_gather")
def cp_gather(shards: list[Tensor], ranks: int) -> Tensor:
    """What follows the all-gather, which has joined the shards, padded to one length."""
    if shards[0].dim() < 2:
        raise Unsupported("SGLang gathers hidden states, which have at least two axes")
    gathered = torch.nn.utils.rnn.pad_sequence(shards, batch_first=True).flatten(0, 1)
    metadata = interleave(ranks).build_metadata(sum(map(len, shards)), None)
    mode = SimpleNamespace(is_context_parallel_extend=lambda: True)
    batch = SimpleNamespace(attn_cp_metadata=metadata, forward_mode=mode)
    with as_rank(0, ranks):
        return to_sequence_order(gathered, batch)


@kernel("cp_query_lens")
def cp_query_lens(query_lens: Tensor, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    with as_rank(rank, ranks):
        _, counts, _, indices = interleave(ranks).shard_per_request(query_lens.tolist(), query_lens)
    return counts, indices
