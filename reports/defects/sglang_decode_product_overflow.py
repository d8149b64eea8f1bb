"""SGLang 1.0.1: with one query head to a KV head, Triton decode multiplies q and k in float16.

One lane of 256 in each overflows, though the logit is 5,793. The grouped kernel is right. Here the
one key has the value 1.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

decode = load("sglang.kernels.ops.attention.decode_attention", "decode_attention_fwd")

q, k, v, out = torch.zeros(4, 1, 1, 128).half()
q[..., 0], k[..., 0], v[:] = 256, 256, 1
workspace = torch.empty(1, 1, 8, 128), torch.empty(1, 1, 8), ints(8), 8
decode(q, k, v, out, ints(0, 1), ints(0).long(), *workspace, 128**-0.5, 1.0, 1.0)

verdict("the output", out[0, 0, 0], 1)
