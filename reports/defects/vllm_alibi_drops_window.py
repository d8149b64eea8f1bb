"""vLLM 0.36.0: the prefix prefill of the ROCM_ATTN backend ignores the window under ALiBi.

The ALiBi kernel is not given the window, though the decode kernel beside it applies both. Here the
last of three queries has a window of 2, whose values are 1; the key before it has the value 0.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

prefill = load("vllm.v1.attention.ops.prefix_prefill", "context_attention_fwd")

q, k, v, out = torch.zeros(4, 3, 1, 64).half()
v[1:] = 1
k_cache, v_cache = torch.zeros(1, 1, 8, 16, 8).half(), torch.zeros(1, 1, 64, 16).half()
batch, one = (ints([0] * 8), ints(0, 3), ints(3), 3, 3), torch.ones(())
prefill(
    q,
    k,
    v,
    out,
    "auto",
    k_cache,
    v_cache,
    *batch,
    one,
    one,
    alibi_slopes=torch.tensor([1 / 256]),
    sliding_window=2,
)

verdict("the last query's output", out[2, 0, 0], 1)
