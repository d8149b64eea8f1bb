"""vLLM 0.36.0: without `causal`, Triton attention zeroes values inside a query's window.

A tile of queries keeps only the values in its first query's window, but each query's weights are
right. Here every value is 1, so any average is 1; the fifth of 16 queries sees keys 3, 4 and 5.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

attention = load("vllm.v1.attention.ops.triton_unified_attention", "unified_attention")

q, out = torch.zeros(2, 16, 1, 32).half()
cache, table = torch.ones(1, 16, 1, 32).half(), ints([0] * 8)
batch = ints(0, 16), 16, ints(16), 16
attention(q, cache, cache, out, *batch, 1.0, False, (1, 1), table, 0, None, None, None)

verdict("the fifth query's output", out[4, 0, 0], 1)
