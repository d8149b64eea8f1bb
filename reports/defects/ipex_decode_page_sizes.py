"""IPEX 2.8.0 on a CPU: decode is wrong, or crashes, unless `block_size` divides 128.

Neither its documentation nor its checks say so. Each partition of 128 keys is read from the start
of a page. Of these 129 keys in a page of 256, only the first has a value, and q = 0.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, decode

q = torch.zeros(1, 1, 64)
k, v = torch.zeros(2, 1, 1, 256, 64)
v[0, 0, 0] = 129
verdict(f"{VERSION}: the mean of the values", decode(q, k, v, 129)[0, 0, 0], 1)
