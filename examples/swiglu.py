"""SwiGLU with clamps as an op of one's own, and vLLM's Triton kernel for it."""

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import silu

import oracle
from oracle.runtimes.stand_ins.loading import launcher

activate = launcher("vllm@0.36.0", "model_executor.layers.activation:swiglustep_and_mul_triton")


@oracle.op(limit=[7.0, 1.5])
def swiglu(x: Float[Tensor, "tokens 2*width"], limit: float) -> Float[Tensor, "tokens width"]:
    gate, up = x.chunk(2, -1)
    return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


@oracle.kernel(swiglu)
def vllm_swiglu(x, limit, out):
    activate(out, x, limit)
