"""The CUDA kernels that SGLang builds on first use. They are declared only where a GPU is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle import declare
from oracle.declare import Function
from oracle.runtimes.forms import token_rows
from oracle.targets.sglang.common import OPS, kernel, release

TOPK = f"{OPS}.attention.dsv4.topk"
fast_topk = release.entry("fast_topk", f"{OPS}.attention.fast_topk")
topk_v1 = release.entry("topk_transform_paged", TOPK)
topk_plan = release.entry("plan_topk_v2", TOPK)
topk_paged = release.entry("topk_transform_paged_v2", TOPK)
topk_bfloat16 = release.entry("topk_transform_bf16_small", TOPK)
conv_fwd = release.entry("causal_conv1d_fwd", f"{OPS}.mamba.causal_conv1d")
conv_update = release.entry("causal_conv1d_update", f"{OPS}.mamba.causal_conv1d")
add_norm = release.entry("fused_add_rmsnorm", f"{OPS}.layernorm.norm")
head_norm = release.entry("fused_inplace_qknorm", f"{OPS}.layernorm.norm")
rotate = release.entry("apply_rope_inplace", f"{OPS}.attention.rope")
norm_rotate = release.entry("qk_norm_rope", f"{OPS}.attention.qk_norm_rope")

# Each dtype and width is built apart, which takes nvcc some seconds.
BUILT: dict[str, Any] = {"dtypes": ["bfloat16"], "head_sizes": [128], "assumes": ["packed_heads"]}
WITH_TOKENS = BUILT | {"assumes": ["packed_heads", "no_empty_sequences"]}
CONV: dict[str, Any] = {
    "dtypes": ["bfloat16"],
    "padding_slot": -1,
    "sizes": {"width": [3, 4], "channels": [1000, 2048]},
}
PAGE = 64


def on_gpu(op: str, **options: Any) -> Callable[[Function], Function]:
    """Scores have a column for each key of the batch, so they may pass 2^31 elements."""
    declared = (declare.kernel if op == "top_k" else kernel)(op, **options)
    return declared if torch.cuda.is_available() else lambda function: function


def models_k(k: int) -> bool:
    return k in (512, 1024, 2048)


def aligned(scores: Tensor) -> Tensor:
    """A copy with whole pages in each row, as the indexer leaves them."""
    return torch.nn.functional.pad(scores, (0, PAGE - scores.shape[1] % PAGE), value=1e4)


def same_pages(scores: Tensor) -> Tensor:
    """A table under which a key's slot is its position."""
    pages = torch.arange(scores.shape[1] // PAGE + 1, dtype=torch.int32, device=scores.device)
    return pages.repeat(len(scores), 1)


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@on_gpu("top_k", supports=lambda k: k in (512, 2048))
def fast_top_k(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor) -> Tensor:
    return fast_topk(scores, lengths, k, row_starts)


@on_gpu("top_k", supports=lambda k: k in (512, 1024))
def top_k_v1(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    topk_v1(scores, lengths, same_pages(scores), out, PAGE)


@on_gpu("top_k", supports=models_k)
def decode_top_k(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    topk_paged(aligned(scores), lengths, same_pages(scores), out, PAGE, topk_plan(lengths))


@on_gpu("top_k", dtypes=["bfloat16"], supports=lambda k, columns: models_k(k) and columns < 16384)
def bfloat16_top_k(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    topk_bfloat16(aligned(scores), lengths, same_pages(scores), out, PAGE)


@on_gpu("causal_conv", **CONV, assumes=["small_pool", "dense_inputs", "no_empty_sequences"])
def cuda_conv_prefill(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor,
) -> Tensor:
    """It works in place, on a copy that has channels before tokens."""
    out = x.new_empty(x.shape[::-1]).copy_(x.T)
    conv_fwd(out, weight, bias, state, query_start, state_slots, has_state, silu, -1)
    return out.T


@on_gpu("causal_conv", **CONV, assumes=["small_pool"])
def cuda_conv_decode(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, state_slots: Tensor
) -> Tensor:
    out = x.clone()
    conv_update(out[..., None], state, weight, bias, silu, None, state_slots, -1)
    return out


@on_gpu("rms_norm", dtypes=["bfloat16"], head_sizes=[2880], assumes=["dense_inputs"])
def cuda_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> None:
    add_norm(x, residual, weight, eps)


@on_gpu("qk_norm", **WITH_TOKENS)
def cuda_qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
    head_norm(q, k, q_weight, k_weight, eps)


@on_gpu("rope", **WITH_TOKENS, supports=lambda rotary_size: rotary_size in (64, 128))
def cuda_rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    lanes = cos_sin.shape[1]
    rotate(q[..., :lanes], k[..., :lanes], cos_sin, positions, is_neox=True)


@on_gpu("norm_rope", **BUILT, supports=lambda rotary_size: rotary_size == 128)
def cuda_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    k = k.clone()
    out = norm_rotate(
        token_rows(q), token_rows(k), q_weight, k_weight, cos_sin, positions, q.shape[2], eps
    )
    return out.view(q.shape), k
