"""torch 2.13.0 on a CPU: compiled `flex_attention` returns 0 for a decode whose logits are low.

Its decoding kernel gives a partition without visible keys the maximum 0. Two sequences of unequal
length are enough. Every logit here is -110 and every value 1, so the output is 1.
"""

from _verdict import verdict

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

q, k, v = torch.zeros(2, 1, 1, 64), torch.ones(2, 1, 1024, 64), torch.ones(2, 1, 1024, 64)
q[..., 0] = -110
lengths = torch.tensor([200, 1024])
mask = create_block_mask(lambda b, h, i, j: j < lengths[b], 2, None, 1, 1024, device="cpu")

eager = flex_attention(q, k, v, block_mask=mask, scale=1.0)[0, 0, 0, 0].item()
out = torch.compile(flex_attention)(q, k, v, block_mask=mask, scale=1.0)[0, 0, 0, 0].item()
print(f"In eager mode the output is {eager:.6g}")
verdict(f"torch {torch.__version__}: the compiled output", out, 1)
