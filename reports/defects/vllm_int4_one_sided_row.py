"""vLLM 0.35.0: the int4 write loses a row whose rotation has one sign.

The scale comes from max - min, but the zero point is clamped to 0..15, so the codes cannot reach a
range that lies away from 0. A key with one lane of 1 rotates into 64 equal lanes of size 1.
"""

from _verdict import verdict

import sys

import torch

from _kernel_files import load

MODULE = "vllm.v1.attention.ops.int4_per_token_head"
write = load(MODULE, "reshape_and_cache_int4")
sys.modules[MODULE].largest_power_of_2_divisor = lambda n: n & -n  # `load` may have mocked these
sys.modules[MODULE]._hadacore_available = bool

key = torch.eye(1, 64).half()[None]
k, v = torch.zeros(2, 1, 16, 1, 32, dtype=torch.uint8)
k_scales, v_scales = torch.zeros(2, 1, 16, 1)
write(key, key, k, v, torch.tensor([0]), k_scale_cache=k_scales, v_scale_cache=v_scales)

scale = k_scales[0, 0, 0]
code, zero = int(k[0, 0, 0, 0]) % 16, int(scale.view(torch.int32)) % 16
verdict("the size of a stored lane", abs(code - zero) * scale, 1)
