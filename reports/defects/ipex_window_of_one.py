"""IPEX 2.8.0 on a CPU: `flash_attn_varlen_func` takes `window_size_left=0` for no window.

Its documented value for none is -1. The second query should see only its own value, which is 1.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, PagedAttention, ints

q, out = torch.zeros(2, 2, 1, 64)
k, v = torch.zeros(2, 1, 1, 16, 64)
v[0, 0, 1] = 1
PagedAttention.flash_attn_varlen_func(
    out, q, k, v, ints(0, 2), ints(0, 2), 2, 2, 1.0, True, ints([0]), None, 0, 0
)
verdict(f"{VERSION}: the second query's output", out[1, 0, 0], 1)
