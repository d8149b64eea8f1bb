"""vLLM 0.35.0: the Triton prefill without a cache takes a window of 1 as none.

The backend passes a window of W as W - 1 keys to either side, and the kernel takes 0 for no limit.
Here the second of two queries should see only its own value, 1, and not the first, 0.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

prefill = load("vllm.v1.attention.ops.triton_prefill_attention", "context_attention_fwd")

q, k, v, out = torch.zeros(4, 2, 1, 64).half()
v[1] = 1
prefill(q, k, v, out, ints(0), ints(2), 2, sliding_window_q=0, sliding_window_k=0)

verdict("the second query's output", out[1, 0, 0], 1)
