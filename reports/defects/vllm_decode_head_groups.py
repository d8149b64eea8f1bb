"""vLLM 0.36.0: Triton decode pairs query heads with the wrong KV head, in groups such as 20 or 24.

Query heads are taken 16 at a time, across the end of a group. Here 40 query heads share two KV
heads, whose values are 0 and 1. Head 20 is the first of the second group.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

decode = load("vllm.v1.attention.ops.triton_decode_attention", "decode_attention_fwd")

q, out = torch.zeros(2, 1, 40, 64).half()
k, v = torch.zeros(2, 1, 16, 2, 64).half()
v[:, :, 1] = 1
lse, parts = torch.empty(1, 40), torch.empty(1, 40, 1, 65)
decode(q, k, v, out, lse, ints([0]), ints(1), parts, 1, 0.125, page_size=16)

verdict("the output of head 20", out[0, 20, 0], 1)
