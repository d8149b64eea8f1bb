"""vLLM 0.35.0: the ROCM_ATTN backend's Triton decode masks keys outside the window with -10,000.

They take over when the logits inside it are lower. Here all three logits are -12,800, and the two
keys in the window have the value 1. The key before them has the value 0.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

attention = load(
    "vllm.v1.attention.ops.chunked_prefill_paged_decode", "chunked_prefill_paged_decode"
)

q, out = torch.full((2, 1, 1, 64), -40.0).half()
k_cache, v_cache = torch.full((1, 1, 8, 16, 8), 40.0).half(), torch.ones(1, 1, 64, 16).half()
v_cache[..., 0] = 0
batch, one = (ints([0] * 8), ints(0, 1), ints(3), 3, 1), torch.ones(())
attention(q, None, None, out, "auto", k_cache, v_cache, *batch, one, one, sliding_window=2)

verdict("the output", out[0, 0, 0], 1)
