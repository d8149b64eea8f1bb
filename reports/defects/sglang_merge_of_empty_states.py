"""SGLang 1.0.1: the Triton merge of two empty states is NaN.

The engine's own extend kernel gives an empty state as (0, -inf). Their merge should be empty too.
"""

from _verdict import verdict

import torch

from _kernel_files import load

merge = load("sglang.kernels.ops.attention.merge_state", "merge_state_triton")

empty = torch.zeros(1, 1, 64).half(), torch.full((1, 1), -torch.inf)
out, lse = merge(*empty, *empty)

verdict(f"the LSE is {lse.item()}, and the output", out[0, 0, 0], 0)
