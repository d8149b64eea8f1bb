"""Top-k routing to linear experts: SGLang's Triton router, then vLLM's fused MoE kernel."""

import torch
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

import oracle
from oracle.runtimes.stand_ins.loading import launcher

MOE = "model_executor.layers.fused_moe.fused_moe"
route = launcher("sglang@1.0.1", "kernels.ops.moe.gemma4_routing:gemma4_fused_routing")
apply = launcher("vllm@0.36.0", f"{MOE}:invoke_fused_moe_triton_kernel")
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


@oracle.op(experts=[8, 60, 128], k=[1, 2, 8])
def moe(
    x: Float[Tensor, "tokens width"],
    logits: Float[Tensor, "tokens experts"],
    weight: Float[Tensor, "experts channels width"],
    k: int,
) -> Float[Tensor, "tokens channels"]:
    best, chosen = logits.topk(k)
    return torch.einsum("tk,tkcw,tw->tc", best.softmax(-1), weight[chosen], x)


@oracle.kernel(moe)
def routed_experts(x, logits, weight, k):
    shares, chosen = route(logits, logits.new_ones(len(weight)), k)
    parts = x.new_empty(len(x), k, weight.shape[1])
    rows = chosen.new_full([1], chosen.numel() * TILES["BLOCK_SIZE_M"])  # a tile for each choice
    routing, unquantised = (shares, None, chosen.view(-1), rows, True, k), [False] * 5
    dtype = getattr(tl, str(x.dtype).removeprefix("torch."))
    apply(x, weight, parts, None, None, *routing, TILES, dtype, *unquantised)
    return parts.sum(1)
