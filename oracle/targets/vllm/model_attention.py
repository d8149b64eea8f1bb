"""The attention kernels that vLLM has for one model."""

import functools

import torch
from torch import Tensor

from oracle.runtimes.stand_ins import gpu
from oracle.runtimes.stand_ins.vllm import FP8
from oracle.targets.vllm.common import MODELS, kernel, launcher, lazy

STEP = f"{MODELS}.step5.nvidia.ops.swa_decode"
MINIMAX = f"{MODELS}.minimax_m3.common.ops.sparse_attn"
OPEN = 64  # a gate whose sigmoid is 1

# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if swa_decode := launcher("swa_decode_gated", STEP, since="swa_decode_plan"):
    plan = lazy("swa_decode_plan", STEP)

    @kernel(
        "paged_attention", dtypes=["bfloat16"], head_sizes=[192], heads=[(12, 1), (32, 2)],
        page_sizes=[16, 64], query_lens=[1, 2, 4], supports=lambda window: bool(window),
        windows=[7, 512],
    )
    def step_window_decode(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        max_query_len: int, scale: float, window: int, out: Tensor,
    ) -> None:
        """Step 5's decode in a window, with drafts. Its gate is held open."""
        (tokens, heads, _), kv_heads = q.shape, k_cache.shape[2]
        pack, splits = plan(
            tokens, kv_heads, heads // kv_heads, max_query_len, gpu().multiprocessors, window
        )
        swa_decode(
            q, k_cache, v_cache, block_table, seq_lens, q.new_full((tokens, heads), OPEN), out,
            scale=scale, window=window, query_len=max_query_len, splits=splits, pack=pack,
        )


BLOCK, CHOSEN = 128, 16  # MiniMax M3 attends to so many blocks of so many keys
block_sparse = functools.partial(
    kernel, "paged_attention", dtypes=["bfloat16"], cache_dtypes=["auto", FP8], layout="hnd_fused",
    head_sizes=[128], heads=[(8, 1), (32, 2)], page_sizes=[BLOCK],
    supports=lambda max_seq_len: max_seq_len <= BLOCK * CHOSEN,
)


def every_block(kv_cache: Tensor, seq_lens: Tensor, query_start: Tensor) -> Tensor:
    """For each KV head and query, the blocks up to its own, the latest first, and then -1."""
    sequence = torch.repeat_interleave(query_start.diff())
    positions = torch.arange(len(sequence), device=sequence.device)
    positions += (seq_lens - query_start[1:])[sequence]
    blocks = positions[:, None] // BLOCK - torch.arange(CHOSEN, device=sequence.device)
    return blocks.clamp(min=-1).int().repeat(kv_cache.shape[1], 1, 1)


if minimax := launcher("minimax_m3_sparse_attn", MINIMAX, since="token_to_req_indices"):
    minimax_decoding = lazy("minimax_m3_sparse_attn_decode", MINIMAX)

    @block_sparse()
    def minimax_prefill(
        q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
        max_query_len: int, scale: float, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
        out: Tensor,
    ) -> None:
        minimax(
            q, kv_cache, every_block(kv_cache, seq_lens, query_start), block_table, query_start,
            seq_lens, seq_lens - query_start.diff(), max_query_len, kv_cache.shape[1], scale, out,
            k_scale_tensor, v_scale_tensor,
        )

    @block_sparse(query_lens=[1, 4])
    def minimax_decode(
        q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
        max_query_len: int, scale: float, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
        out: Tensor,
    ) -> None:
        minimax_decoding(
            q, kv_cache, every_block(kv_cache, seq_lens, query_start), block_table, seq_lens,
            kv_cache.shape[1], scale, out, max_query_len, k_scale_tensor, v_scale_tensor,
        )
