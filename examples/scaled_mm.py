"""An fp8 matrix product with a scale for each token and channel, and vLLM's Triton kernel."""

from jaxtyping import Float, Float8e4m3fn, Float32
from torch import Tensor

import oracle
from oracle.runtimes.stand_ins.loading import launcher

MODULE = "model_executor.layers.quantization.compressed_tensors.triton_scaled_mm"
multiply = launcher("vllm@0.36.0", f"{MODULE}:triton_scaled_mm")


@oracle.op
def scaled_mm(
    x: Float8e4m3fn[Tensor, "tokens depth"],
    weight: Float8e4m3fn[Tensor, "channels depth"],
    x_scale: Float32[Tensor, "tokens 1"],
    weight_scale: Float32[Tensor, "channels 1"],
    bias: Float[Tensor, " channels"] | None = None,
) -> Float[Tensor, "tokens channels"]:
    product = x @ weight.T * x_scale * weight_scale.T
    return product if bias is None else product + bias


@oracle.kernel(scaled_mm, assumes=["dense_inputs"])  # it reads the scales without their strides
def vllm_scaled_mm(x, weight, x_scale, weight_scale, bias, out):
    out.copy_(multiply(x, weight.T, x_scale, weight_scale, out.dtype, bias))
