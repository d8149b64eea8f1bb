"""vLLM 0.36.0: with one query head to a KV head, Triton decode sums q.k in 16 bits.

In float16 the sum overflows before it is scaled; in bfloat16 it keeps 8 bits. The grouped kernel
sums in float32. Here q.k is 128 x 24 x 24 = 73,728, and the one key has the value 1.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

decode = load("vllm.v1.attention.ops.triton_decode_attention", "decode_attention_fwd")

q, out = torch.full((2, 1, 1, 128), 24.0).half()
k, v = torch.full((1, 16, 1, 128), 24.0).half(), torch.ones(1, 16, 1, 128).half()
lse, parts = torch.empty(1, 1), torch.empty(1, 1, 1, 129)
decode(q, k, v, out, lse, ints([0]), ints(1), parts, 1, 128**-0.5, page_size=16)

verdict("the output", out[0, 0, 0], 1)
