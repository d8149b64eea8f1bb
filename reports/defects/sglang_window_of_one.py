"""SGLang 1.0.1: Triton extend takes a window of 1 as none.

`sliding_window_size` counts the keys before a query's own, and -1 is no window, but the kernel
tests for > 0. Here the second of two queries should see only its own value, 1. The first is 0.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

extend = load("sglang.kernels.ops.attention.extend_attention", "extend_attention_fwd")

q, k, v, out = torch.zeros(4, 2, 1, 64).half()
v[1] = 1
batch = ints(0, 2), ints(0, 0), ints(0).long()  # two new tokens, and no prefix
extend(q, k, v, out, k, v, *batch, None, True, None, 2, 1.0, 1.0, sliding_window_size=0)

verdict("the second query's output", out[1, 0, 0], 1)
