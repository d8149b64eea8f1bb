"""vLLM 0.36.0: decode context parallelism does not compile for 3, 6 or 12 ranks.

`correct_attn_out` passes the number of ranks as `N_ROUNDED` without rounding it, and the kernel
calls `tl.arange(0, N_ROUNDED)`, which Triton refuses unless that is a power of two. The config
accepts any size that divides the tensor-parallel one, and the all-to-all back end takes them all.
Here three ranks have the same LSE, so each should keep a third of its output. It needs a GPU.
"""

from _verdict import verdict

import torch
from triton import TritonError

from _kernel_files import load

out, lses = torch.ones(1, 6, 128, device="cuda").half(), torch.zeros(3, 1, 6)
correct_attn_out = load("vllm.v1.attention.ops.dcp", "correct_attn_out")

try:
    correct_attn_out(out, lses, 0, None)
except TritonError as error:
    if "power of 2" not in str(error):
        raise
    print(f"It raised: {str(error).splitlines()[-1]}")
verdict("a rank's share of the output", out[0, 0, 0], 1 / 3)
