"""A KDA layer's prefill as a CUDA graph replays it: on tables that are padded to a fixed size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from oracle.targets.sglang.common import kernel, release
from oracle.targets.sglang.delta import KDA, chunk_by_channel
from oracle.targets.sglang.mamba import CONV, MAMBA, conv_fn

GRAPH = "sglang.srt.layers.attention.linear.kda_prefill_graph"
# The engine's setting for a graph's sequences. With 4 heads, 64 is the least that always takes
# `chunk_kda` off its path for small batches, which the other adapters check.
SEQUENCES = 64
CHUNK = 64
NO_CHUNK, NO_BLOCK = (0, 2**20), (-1, 0)


class Tables(NamedTuple):
    query_start: Tensor
    blocks: Tensor  # a sequence, and the number of a block of tokens within it
    first_block: Tensor  # of each sequence


def filled(per_sequence: Tensor, value: int) -> Tensor:
    return pad(per_sequence, (0, max(SEQUENCES - len(per_sequence), 0)), value=value)


def tables(query_start: Tensor, tokens: int, block: int, no_block: tuple[int, int]) -> Tables:
    """They have room for any batch of this many tokens, and share one buffer."""
    lens = filled(query_start.diff(), 0)
    counts = -(-lens // block)
    rows = [(seq, each) for seq, count in enumerate(counts.tolist()) for each in range(count)]
    rows += [no_block] * (-(-tokens // block) + len(lens) - len(rows))
    parts = pad(lens.cumsum(0), (1, 0)), lens.new_tensor(rows), pad(counts.cumsum(0), (1, 0))
    views = torch.cat([x.flatten() for x in parts]).int().split([x.numel() for x in parts])
    return Tables(views[0], views[1].view(-1, 2), views[2])


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if not release.predates("KDAPrefillGraphMetadata", GRAPH):

    @kernel("delta_rule", **KDA)
    def graph_kda_prefill(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
        query_start: Tensor, l2norm: bool, min_log_decay: float | None,
    ) -> Tensor:
        starts, chunks, first_chunk = tables(query_start, len(q), CHUNK, NO_CHUNK)
        inputs = (x[None] for x in (q, k, v.clone(), channel_raw_decay, raw_beta))
        return chunk_by_channel(
            *inputs, None, state, filled(state_slots, -1), l2norm, starts, a_log,
            channel_dt_bias.flatten(), min_log_decay, beta_is_raw=True, chunk_indices=chunks,
            chunk_offsets=first_chunk,
        )[0]

    @kernel("causal_conv", **CONV)
    def graph_conv_prefill(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    ) -> Tensor:
        block = release.function("CAUSAL_CONV1D_FWD_BLOCK_M", f"{MAMBA}.causal_conv1d_triton")
        starts, blocks, _ = tables(query_start, len(x), block, NO_BLOCK)
        return conv_fn(
            x.T, weight, bias, state, starts, None, filled(state_slots, -1),
            filled(has_state, False), "silu" if silu else None, block_table=blocks,
        ).T
