"""SGLang's Triton kernels for the sparse attention of DeepSeek and of Qwen."""

from typing import Any

import torch
from torch import Tensor

from oracle.targets.sglang.common import OPS, kernel, release

DSA = f"{OPS}.attention.dsa"
prefill = release.entry("sparse_mla_prefill", f"{DSA}.triton_sparse_mla_prefill")
split = release.entry("triton_sparse_mla_fwd", f"{DSA}.triton_sparse_mla")
QSA = "sglang.srt.layers.attention.qsa.sparse_attn"
qsa_split = release.entry("sparse_gqa_decode_splitk_triton", QSA)
qsa_paged = release.entry("sparse_gqa_paged_prefill_triton", QSA)

GROUPED: dict[str, Any] = {
    "dtypes": ["bfloat16"],
    "layout": "flat",
    "heads": [(24, 2), (6, 1)],
    "head_sizes": [256],
    "page_sizes": [1],
}
SPARSE: dict[str, Any] = {
    "dtypes": ["bfloat16"],
    "heads": [(8, 1), (16, 1)],
    "head_sizes": [576],
    "page_sizes": [64],
    "assumes": ["dense_inputs"],
}


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel("mla_attention", **SPARSE)
def sparse_prefill(
    q: Tensor, kv_cache: Tensor, topk_slots: Tensor, query_start: Tensor, scale: float
) -> Tensor:
    return prefill(q, kv_cache.view(-1, 576), topk_slots, scale)


@kernel("mla_attention", **SPARSE)
def sparse_decode(q: Tensor, kv_cache: Tensor, topk_slots: Tensor, scale: float) -> Tensor:
    rows = kv_cache.view(-1, 1, 576)
    return split(q[..., :512], q[..., 512:], rows, topk_slots[:, None], scale)[0]


@kernel("sparse_attention", **GROUPED)
def qsa_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    topk_indices: Tensor, scale: float,
) -> Tensor:
    requests = torch.arange(len(q), device=q.device)
    return qsa_split(q, k_cache, v_cache, block_table, requests, topk_indices, seq_lens, scale)


@kernel("sparse_attention", **GROUPED)
def qsa_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    query_start: Tensor, max_query_len: int, topk_indices: Tensor, scale: float,
) -> Tensor:
    """The indexer puts the -1 of a list last."""
    listed = topk_indices.gather(1, (topk_indices < 0).byte().argsort(stable=True))
    return qsa_paged(
        q, k_cache, v_cache, block_table, listed, query_start, seq_lens, scale, max_q=max_query_len
    )
