"""SGLang 1.0.1: Triton extend returns an infinite LSE when a sink leads the logits by 89 or more.

exp(sink - largest logit) overflows float32, since the sink has no part in the maximum. The engine's
merge takes +inf for an empty state. Here one key has the logit -100, and the sink is 0.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

extend = load("sglang.kernels.ops.attention.extend_attention", "extend_attention_fwd")

k, v, out = torch.ones(3, 1, 1, 64).half()
batch, lse = (ints(0, 1), ints(0, 0), ints(0).long()), torch.empty(1, 1)
extend(
    -12.5 * k,
    k,
    v,
    out,
    k,
    v,
    *batch,
    None,
    True,
    None,
    1,
    1.0,
    1.0,
    sinks=torch.zeros(1),
    lse_extend=lse,
)

verdict("the LSE", lse[0, 0], 0)
