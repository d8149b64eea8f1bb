"""vLLM's Triton kernels that choose keys: an indexer's logits, and MiniMax M3's top-k."""

import torch
from torch import Tensor

from oracle.declare import Unsupported
from oracle.targets.vllm.common import kernel, launcher

INDEXER = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
MINIMAX = "vllm.models.minimax_m3.common.ops.index_topk"
BLOCK = 128  # MiniMax M3 scores blocks of so many keys
MASK = 1e30  # its top-k masks with minus this
# The kernel is written for AMD's GPUs. On NVIDIA's, the sums of an 8-bit dot keep about 14 bits.
SUMS = {"sums": "tf32"} if torch.version.cuda and torch.cuda.is_available() else {}

if paged_mqa_logits := launcher("rocm_fp8_paged_mqa_logits_triton", INDEXER):

    @kernel(
        "indexer_logits",
        heads=[(16, 1), (32, 1), (64, 1)],
        page_sizes=[64, 128, 256],
        numerics=SUMS,
        assumes=["small_pool"],
    )
    def indexer_logits(
        q: Tensor,
        weights: Tensor,
        k_cache: Tensor,
        k_scale_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
    ) -> Tensor:
        """The decode kernel. A page is bytes: all its values, and then all its scales."""
        pages, page_size, _ = k_cache.shape
        parts = (x.flatten(1).contiguous().view(torch.uint8) for x in (k_cache, k_scale_cache))
        cache = torch.cat(list(parts), 1).view(pages, page_size, 1, -1)
        columns = block_table.shape[1] * page_size
        return paged_mqa_logits(q[:, None], cache, weights, seq_lens, block_table, columns)


# Its sorting network takes seconds for each row in the interpreter.
if torch.cuda.is_available() and (index_topk := launcher("minimax_m3_index_topk", MINIMAX)):

    @kernel("top_k", supports=lambda k: k == 16)
    def top_k(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> None:
        """Each row is a sequence of one query, whose position lies in its last block."""
        live = torch.arange(scores.shape[1], device=out.device) < lengths[:, None]
        if (live & (scores.abs() >= MASK)).any():
            raise Unsupported("it masks with -1e30, so scores must be smaller than that")
        queries = torch.arange(len(scores) + 1, dtype=torch.int32, device=out.device)
        index_topk(scores[None], queries, (lengths - 1) * BLOCK, 1, k, 0, 0, out[None])
