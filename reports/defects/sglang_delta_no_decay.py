"""SGLang 1.0.1: the chunked delta rule drops earlier tokens where a token does not decay.

`chunk_gated_delta_rule` takes the decay from token j to token i as `safe_exp(g_i - g_j)`, which is
0 for a positive argument. g is a float32 `tl.cumsum`, and a GPU's parallel scan is not monotonic:
where the log decays between j and i are 0, or below the sum's last bit, g_i can exceed g_j by a
rounding. The weight is then 0 and not 1, in the output and in the stored state. fla removed
`safe_exp` in https://github.com/fla-org/flash-linear-attention/pull/463. Here the fourth token does
not decay, and reads the value 1 of the third. It needs a GPU: Triton's interpreter adds serially.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

keys = torch.eye(4, 128, device="cuda").bfloat16()[None, :, None]
rule = load("sglang.kernels.ops.attention.fla.chunk", "chunk_gated_delta_rule")

log_decay = torch.tensor([-0.1, -0.1, -0.5, 0]).view(1, 4, 1)  # (a + b) + c > a + (b + c)
q, v, beta = keys.roll(1, 1), torch.ones_like(keys), torch.ones(1, 4, 1)
state = torch.zeros(1, 1, 128, 128)
out, *_ = rule(q, keys, v, log_decay, beta, 1.0, state, ints(0), ints(0, 4))

verdict("the fourth token's output", out[0, 3, 0, 0], 1)
