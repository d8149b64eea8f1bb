"""lmdeploy 0.18.0: `flash_attn_varlen_func` reads past each key, for heads of 72.

Such a head is loaded as 64 and 16 lanes. For whole tiles `k_bound0` is `(1, )`, as for V, but K's
block is transposed: that checks the keys, and not the lanes. So the 8 elements behind a key are
multiplied by 0, and NaN there spoils the head. Behind a contiguous K they are outside the tensor.
`(0, )` mends it. Here 128 keys are a slice of rows whose other lanes are NaN.
"""

from _verdict import verdict

import torch

from _kernel_files import ints
from _lmdeploy_files import load

attend = load("flashattention", "flash_attn_varlen_func")

rows = torch.full((128, 1, 80), torch.nan).half()
k = rows[..., :72].zero_()
q, v = torch.ones(1, 1, 72).half(), torch.ones(128, 1, 72).half()
out = attend(q, k, v, ints(0, 1), ints(0, 128), 1, causal=False, kv_layout="shd")

verdict("the output", out[0, 0, 0], 1)
