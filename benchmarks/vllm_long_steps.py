"""Four of vLLM's kernels between matrix products, as ops of our own, in steps past 2^31 elements.

    oracle check --target benchmarks/vllm_long_steps.py --effort quick --require-hardware

Only a GPU gets such steps. Each kernel fails there, as reports/defects/README.md describes.
"""

from types import SimpleNamespace

import torch
from jaxtyping import Float
from torch import Tensor

import oracle
from oracle.runtimes.stand_ins.loading import launcher


def layer(path: str):
    return launcher("vllm@0.36.0", f"model_executor.layers.{path}")


relu2_fp8 = layer("fusion.relu2_fp8_quant:relu_squared_static_fp8_quant")
to_int8 = layer("quantization.utils.int8_utils:per_token_quant_int8")
through_mxfp8 = layer("quantization.utils.mxfp8_utils:mxfp8_e4m3_quant_dequant")
mul_sum = layer("fused_moe.moe_fused_mul_sum:moe_fused_mul_sum")
DENSE = {"dtypes": ["bfloat16"], "assumes": ["dense_inputs"]}


@oracle.op(rows=oracle.axis(batch=True), width=[4096], squared=[False, True])
def quantised(x: Float[Tensor, "rows width"], squared: bool) -> Float[Tensor, "rows width"]:
    return x.relu().square() if squared else x.clone()


@quantised.prepare
def small_whole_numbers(x):
    return {"x": (6 * x / x.abs().amax(1, keepdim=True).clamp(min=1e-30)).round()}


@quantised.accepts()
def within_a_code(got, exact):
    """Half a step of e4m3, or of int8 under the row's scale, and two roundings to bfloat16."""
    step = exact.abs().amax(1, keepdim=True) / 127
    return ((got - exact).abs() <= (2**-4 + 2**-7) * exact.abs() + step / 2).all(1)


@oracle.op(rows=oracle.axis(batch=True), width=[2048], k=[2])
def weighted_sum(
    x: Float[Tensor, "rows k width"], weights: Float[Tensor, "rows k"]
) -> Float[Tensor, "rows width"]:
    return (x * weights[..., None]).sum(1)


@oracle.kernel(quantised, squared=True, **DENSE)
def relu2(x):
    return relu2_fp8(x, SimpleNamespace(input_scale=torch.ones(1, device=x.device))).data.bfloat16()


@oracle.kernel(quantised, squared=False, **DENSE)
def int8(x):
    codes, scales = to_int8(x)
    return codes.bfloat16().mul_(scales.bfloat16())


@oracle.kernel(quantised, squared=False, **DENSE)
def mxfp8(x):
    return through_mxfp8(x)


@oracle.kernel(weighted_sum, **DENSE)
def moe_sum(x, weights):
    return mul_sum(x, weights)
