"""IPEX 2.8.0 on a CPU: decode under a window returns 0 when the visible logits are all low.

A partition of 128 keys that lies left of the window counts as having a logit of 0. Every logit
here is -110 and every value 1, so the output is 1 whatever the weights.
"""

import torch
from _ipex_calls import VERSION, decode
from _verdict import verdict

q, k, v = torch.zeros(1, 1, 64), torch.ones(9, 1, 16, 64), torch.ones(9, 1, 16, 64)
q[..., 0] = -110
print(f"Without a window the output is {decode(q, k, v, 144)[0, 0, 0]:.6g}")
verdict(
    f"{VERSION}: the output under a window of 16", decode(q, k, v, 144, window_size=16)[0, 0, 0], 1
)
