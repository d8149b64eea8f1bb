"""vLLM 0.36.0: Kimi's packed convolution stores a wrong state after a long chunk of a prompt.

`_new_state_row` computes `src * stride_x_token` in int32, where src counts the tokens of the chunk.
x is a view into the fused projection, so the product wraps once a chunk has 2^31 / stride tokens:
43,493 in Kimi K3 at TP 1. The next chunk or decode then starts from other memory, or the load is
illegal. Here all inputs are 1, and the memory at the wrapped offset 0. It needs a GPU with 9 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

conv = load("vllm.models.kimi_k3.nvidia.ops.kda_conv", "packed_causal_conv1d_fn")

TOKENS, STRIDE = 43_494, 49_376
memory = torch.empty(2**31 + TOKENS * STRIDE, dtype=torch.bfloat16, device="cuda")
memory[:STRIDE] = 0
x = memory[2**31 :].view(TOKENS, STRIDE)[:, :128].fill_(1)
states = torch.zeros(2, 128, 3)

conv(x, torch.ones(128, 4), None, states, ints(0, TOKENS), ints(1), torch.tensor([False]), 128)
verdict("the newest input in the state", states[1, 0, 2], 1)
