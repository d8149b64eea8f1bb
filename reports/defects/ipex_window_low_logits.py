"""IPEX 2.8.0 on a CPU: decode under a window tends to 0 when the visible logits are low.

A partition of 128 keys that lies left of the window counts as having a logit of 0. Every logit
here is -30 and every value 1, so the output is 1 whatever the weights.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, decode

q, k, v = torch.zeros(1, 1, 64), torch.ones(19, 1, 16, 64), torch.ones(19, 1, 16, 64)
q[..., 0] = -30
print(f"Without a window the output is {decode(q, k, v, 300)[0, 0, 0]:.6g}")
verdict(
    f"{VERSION}: the output under a window of 100",
    decode(q, k, v, 300, window_size=100)[0, 0, 0],
    1,
)
