"""IPEX 2.8.0 on a CPU: `k_scale` and `v_scale` of an fp8 cache are accepted and ignored.

The write ignores them too, so they cancel as long as no value leaves fp8's range. Here the value
100,000 is written and read with the scale 4, which should store it as 24,576.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, PagedAttention, decode, ints

q = torch.zeros(1, 1, 64, dtype=torch.bfloat16)
k, v = torch.zeros(2, 1, 1, 16, 64).to(torch.float8_e5m2)
PagedAttention.reshape_and_cache(q, q + 100_000, k, v, ints(0), "fp8", 4.0, 4.0)
verdict(f"{VERSION}: the output", decode(q, k, v, 1, k_scale=4.0, v_scale=4.0)[0, 0, 0], 4 * 24_576)
