"""vLLM 0.36.0: the Triton `merge_attn_states` wraps its offsets at 32 bits.

The kernel computes `token_idx * num_heads * head_stride` in int32. With DeepSeek's 128 heads of 128
that wraps from token 131,072 of a step on, and the kernel reads and writes 8 GB before its tensors.
Here both sides of the last token are 1, and its output is never written. It needs a GPU with 18 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load

merge = load("vllm.v1.attention.ops.triton_merge_attn_states", "merge_attn_states")

TOKENS, HEADS = 131_073, 128
memory = torch.zeros(2, 2**31 + TOKENS * HEADS * 128, dtype=torch.float16, device="cuda")
side, out = memory[:, 2**31 :].unflatten(1, (TOKENS, HEADS, 128))  # a wrapped access stays inside
lse = torch.zeros(HEADS, TOKENS)

merge(out, side.fill_(1), lse, side, lse)
verdict("the last token's output", out[-1, 0, 0], 1)
