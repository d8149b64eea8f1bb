"""SGLang 1.0.1: a short KDA prefill keeps keys that a strong decay should have erased.

With at most 256 chunks times heads, `chunk_kda` takes its fused path. That splits a decay into
exp2(g_i - g_0) and exp2(g_0 - g_j), and clamps each exponent to 126. Once a channel has decayed by
more than 2^126 within 16 tokens, both are clamped and their product is 1, so all later decay is
lost. Here each token has the log decay -100, so the third query should not see the second key.
Upstream: https://github.com/sgl-project/sglang/issues/39971
"""

from _verdict import verdict

import torch

from _kernel_files import ON_GPU, load

intra = load("sglang.kernels.ops.attention.fla.chunk_intra", "chunk_kda_fwd_intra")
tuner = intra.__globals__["chunk_kda_fwd_kernel_inter_solve_fused"].fn
del tuner.configs[1:]  # the interpreter cannot time them
if not ON_GPU:  # nor can it follow this alias
    intra.__globals__["exp2"] = lambda x: intra.__globals__["tl"].exp2(x)

q, k, v = torch.zeros(3, 1, 3, 1, 128, dtype=torch.bfloat16 if ON_GPU else torch.float32)
q[0, 2, 0, 0], k[0, 1, 0, 0] = 1, 1
decay = torch.full(q.shape, -100 * 1.4427).cumsum(1)  # as `chunk_kda` sums them, in base 2
beta = torch.ones(1, 3, 1)
*_, weights, _ = intra(q, k, v, decay, beta, 1.0, fuse_diagonal=True, fuse_recompute=True)

verdict("the weight of that key", weights[0, 2, 0, 1], 0)
