"""SGLang 1.0.1: deterministic inference's extend kernel gets `xai_temperature_len` wrong.

Past position L, decode and the usual extend multiply the logits by log2(position) / log2(L). The
unified kernel multiplies them by L / (position + 1). Here both get the same 17 tokens, with L = 4.
Upstream: https://github.com/sgl-project/sglang/issues/32942
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

extend = load("sglang.kernels.ops.attention.extend_attention", "extend_attention_fwd")
unified = load("sglang.kernels.ops.attention.extend_attention", "extend_attention_fwd_unified")

q, k, v, usual, out = torch.zeros(5, 17, 1, 64).half()
q[:], k[0], v[0] = 0.25, 1, 1  # the first key has the logit 2, and the others 0
starts, slots = ints(0, 17), torch.arange(17)
extend(
    q,
    k,
    v,
    usual,
    k,
    v,
    starts,
    ints(0, 0),
    slots,
    None,
    True,
    None,
    17,
    1.0,
    1.0,
    xai_temperature_len=4,
)
unified(q, out, k, v, 1.0, 1.0, starts, starts, slots, ints(0), 17, xai_temperature_len=4)

verdict("the last query's output", out[16, 0, 0], usual[16, 0, 0].item())
