"""lmdeploy 0.18.0: a float16 decode on an fp8 cache loses small weights to `v_scale`.

`_fwd_grouped_split_quant_kernel` multiplies the softmax weights by `v_scale`, and then rounds them
to the query's dtype. Under a calibrated scale of 1/448, a weight below 0.03 is subnormal in
float16, and one below 1e-5 is 0. Scaling the sum instead mends it. Here one key leads by a logit of
12 and has no value, and the other 63 have the value 1.
"""

from _verdict import verdict

import math

import torch

from _lmdeploy_files import POLICIES, load

attend = load("pagedattention", "flash_attn_with_kvcache")

q = torch.zeros(1, 8, 64).half()
k, v = torch.zeros(2, 1, 64, 1, 64)
q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 1, 12, 448
out = attend(
    q,
    k.to(torch.float8_e4m3fn),
    v.to(torch.float8_e4m3fn),
    torch.tensor([64]),
    torch.tensor([[0]]),
    softmax_scale=1.0,
    quant_policy=POLICIES["FP8"],
    k_scales_zeros=torch.tensor(1.0),
    v_scales_zeros=torch.tensor(1 / 448),
)

verdict("the output", out[0, 0, 0], 63 / (63 + math.exp(12)), tolerance=1e-5)
