"""vLLM 0.36.0: the Triton attention of vision encoders wraps its offsets at 32 bits.

`triton_prefill_attention._fwd_kernel` multiplies int32 token numbers by the token strides. An
encoder takes a whole video in one call, and V is a view into its fused QKV, with a stride of 3,456
in Qwen3-VL. So frames from patch 621,379 on read 8 GB before their values: a wrong output, or an
illegal memory access. Here that frame's values are 1, and those at the wrapped offset 0. It needs
9 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

attention = load("vllm.v1.attention.ops.triton_prefill_attention", "context_attention_fwd")

FIRST, FRAME, STRIDE = 621_379, 16, 3456
PATCHES = FIRST + FRAME
memory = torch.empty(2**31 + PATCHES * STRIDE, dtype=torch.float16)  # a wrapped read stays inside
memory[: (FRAME + 1) * STRIDE] = 0
v = memory[2**31 :].view(PATCHES, 1, STRIDE)[..., :64]
v[FIRST:] = 1
q, out = torch.zeros(2, PATCHES, 1, 64, dtype=torch.float16)

attention(q, q, v, out, ints(FIRST), ints(FRAME), FRAME, is_causal=False)
verdict("the frame's output", out[FIRST, 0, 0], 1)
