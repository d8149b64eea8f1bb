"""vLLM 0.36.0: Qwen3.5's fused gated norm wraps the offset of its gate at 32 bits.

`_fused_gdn_gated_rms_norm_kernel` computes `rows * stride_z_tok` in int32. The gate is a view into
the fused QKVZ projection, whose rows have 16,384 elements in Qwen3.5-27B, so from token 131,072 of
a step on it reads 8 GB before its gate: a wrong output, or an illegal memory access. Here the last
token's gate is open, and the memory at the wrapped offset would close it. It needs a GPU with 9 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load

norm = load("vllm.models.qwen3_5.common.fused_gdn_gated_norm", "fused_gdn_gated_rms_norm")

TOKENS, STRIDE = 131_073, 16_384
memory = torch.empty(2**31 + TOKENS * STRIDE, dtype=torch.bfloat16, device="cuda")
memory[:STRIDE] = -30
gate = memory[2**31 :].view(TOKENS, STRIDE)[:, :128].fill_(30)
x, out = torch.ones(2, TOKENS, 128, dtype=torch.bfloat16)

norm(x, gate, torch.ones(128).bfloat16(), out, 1e-6, 1, 128, True, "sigmoid")
verdict("the last token's output", out[-1, 0], 1)
