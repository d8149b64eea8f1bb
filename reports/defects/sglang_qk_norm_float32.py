"""SGLang 1.0.1: the fused Gemma QK norm rounds float32 results to bfloat16.

It takes every dtype but float16 for bfloat16. Here q is all ones, so the result is 1 + weight.
"""

from _verdict import verdict

import torch

from _kernel_files import load

norm = load("sglang.srt.layers.qk_norm", "fused_qk_gemma_rmsnorm")

q, weight = torch.ones(1, 1, 64), torch.full((64,), 0.003)
out, _ = norm(q, q, weight, weight, 1e-6, 64)

verdict("the output", out[0, 0], 1.003, tolerance=1e-5)
