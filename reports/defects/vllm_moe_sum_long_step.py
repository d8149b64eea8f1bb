"""vLLM 0.36.0: `moe_fused_mul_sum` wraps the offset of its output at 32 bits.

The offset of its input has been widened, but `outputs_ptr + pid_m * hidden_size` is still int32.
With a hidden size of 7,168, tokens from 299,594 on are written 8 GB before their rows. Here every
input and weight is 1, and the last row is never written. It needs a GPU with 13 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load

TOKENS, HIDDEN = 299_595, 7168
memory = torch.zeros(2**31 + TOKENS * HIDDEN, dtype=torch.bfloat16, device="cuda")
out = memory[2**31 :].view(TOKENS, HIDDEN)  # a wrapped write stays inside
mul_sum = load("vllm.model_executor.layers.fused_moe.moe_fused_mul_sum", "moe_fused_mul_sum")

mul_sum(torch.ones_like(out)[:, None], torch.ones(TOKENS, 1), out)
verdict("the last token's output", out[-1, 0], 1)
