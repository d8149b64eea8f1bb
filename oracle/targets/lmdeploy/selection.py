"""The indexer by which lmdeploy chooses the keys of DeepSeek's sparse attention."""

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.lmdeploy.common import CUDA, PAGE, release

index = release.entry("fp8_index", f"{CUDA}.ds_index")
bitonic = release.entry("bitonic_topk", f"{CUDA}.bitonic_topk")


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel(
    "indexer_logits", heads=[(32, 1), (64, 1)], head_sizes=[128], page_sizes=[PAGE],
    assumes=["no_empty_sequences"],
)
def indexer_logits(
    q: Tensor, weights: Tensor, k_cache: Tensor, k_scale_cache: Tensor, block_table: Tensor,
    seq_lens: Tensor, query_start: Tensor, max_query_len: int, max_seq_len: int,
) -> Tensor:
    return index(
        q, weights, k_cache, k_scale_cache, query_start, seq_lens, block_table, max_query_len,
        max_seq_len, causal=True,
    )


@kernel("top_k", supports=lambda k: k in (512, 2048), assumes=["dense_inputs"])
def top_k(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    return bitonic(scores, torch.ones_like(lengths), lengths, k)
