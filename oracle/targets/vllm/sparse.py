"""vLLM's Triton kernels for attention on lists of keys."""

import functools

import torch
from torch import Tensor

from oracle.runtimes.stand_ins.loading import as_if_cuda
from oracle.targets.vllm.common import MODELS, kernel, launcher

ROCM = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
sparse_mla = functools.partial(
    kernel, "mla_attention", dtypes=["bfloat16"], head_sizes=[576], page_sizes=[64],
    heads=[(8, 1), (16, 1), (64, 1)],
)  # fmt: skip


def rows_of(kv_cache: Tensor) -> Tensor:
    return kv_cache.view(-1, 1, kv_cache.shape[2])


def ragged(topk_slots: Tensor) -> tuple[Tensor, Tensor]:
    """The lists without their gaps, end to end, and where each starts."""
    used = topk_slots >= 0
    return topk_slots[used], torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)).int()


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if xpu := launcher(
    "triton_bf16_mla_sparse_interface", "vllm.v1.attention.ops.xpu_mla_sparse", since="attn_sink",
):

    @sparse_mla(assumes=["dense_inputs"])
    def xpu_sparse_mla(
        q: Tensor, kv_cache: Tensor, topk_slots: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """The `XPU_MLA_SPARSE` backend's. It takes lists of whole tiles of 16."""
        lists = torch.nn.functional.pad(topk_slots, (0, -topk_slots.shape[1] % 16), value=-1)
        return xpu(q, rows_of(kv_cache), lists[:, None], scale, attn_sink=sinks)[0]


if rocm_prefill := launcher("_rocm_sparse_attn_prefill_ragged_triton", ROCM):

    @sparse_mla(assumes=["dense_inputs"])
    def rocm_sparse_prefill(
        q: Tensor, kv_cache: Tensor, topk_slots: Tensor, scale: float, sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        inputs = map(as_if_cuda, (q, rows_of(kv_cache)[:, 0], *ragged(topk_slots)))
        rocm_prefill(*inputs, scale, sinks, 512, 64, out=out)


if rocm_decode := launcher("_rocm_sparse_attn_decode_ragged_triton", ROCM):

    @sparse_mla(layout="ds_584", head_sizes=[512], page_sizes=[64, 256])
    def rocm_sparse_decode(
        q: Tensor, kv_cache: Tensor, topk_slots: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """DeepSeek V4's, with one cache."""
        inputs = map(as_if_cuda, (q, kv_cache, *ragged(topk_slots)))
        return rocm_decode(*inputs, scale, sinks, 448, 64).as_subclass(Tensor)


if qsa := launcher(
    "qsa_sparse_paged_attention", f"{MODELS}.qwen4_exp.nvidia.ops.qsa", since="valid_counts",
):

    @kernel(
        "sparse_attention", dtypes=["bfloat16"], head_sizes=[256], heads=[(3, 1), (24, 2)],
        page_sizes=[16, 400],
    )
    def qwen_sparse(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, max_query_len: int, topk_indices: Tensor, out: Tensor,
    ) -> None:
        """Qwen4Exp's, on blocks of one key. Its gate is held open."""
        sequence = torch.repeat_interleave(query_start.diff())
        positions = torch.arange(len(q), device=q.device) + (seq_lens - query_start[1:])[sequence]
        lists = topk_indices.gather(1, (topk_indices < 0).byte().argsort(stable=True))
        qsa(
            q, k_cache, v_cache, lists, block_table, sequence.int(), max_query_len > 8, out,
            output_gate=torch.full_like(out, 64), positions=positions, compress_ratio=1,
        )
