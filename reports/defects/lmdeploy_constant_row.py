"""lmdeploy 0.18.0: a constant row, such as zeros, becomes NaN in an int8 or int4 cache.

`_quant_int8` and `_quant_int4` take a scale from max - min with no floor, and then divide by it
for the zero point. In float16 that also overflows for a row whose range is under 0.4% of its
values. Here one row of zeros is written and read back.
"""

from _verdict import verdict

import torch

from _lmdeploy_files import load

fill = load("fill_kv_cache", "fill_kv_cache")
flatten = load("flatten_kv_cache", "flatten_kv_cache")

row = torch.zeros(1, 1, 128).half()
caches = torch.zeros(2, 1, 64, 1, 128, dtype=torch.uint8)
scales = torch.zeros(2, 1, 64, 1, 2).half()
one, table = torch.tensor([1]), torch.tensor([[0]])
fill(row, row, *caches, 0 * one, one, one, 1, table, *scales, 8)
keys, _ = flatten(*caches, one, table, None, 1, row.dtype, *scales, 8)

verdict("the key", keys[0, 0, 0], 0)
