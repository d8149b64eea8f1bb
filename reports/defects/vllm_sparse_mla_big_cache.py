"""vLLM 0.36.0: the Triton sparse MLA of the XPU back end wraps offsets into the cache at 32 bits.

`_bf16_mla_sparse_kernel` multiplies int32 row numbers by the row's stride. With rows of 576 that
overflows from row 3,728,271 on, which is 4.3 GB into the cache, and the kernel silently reads other
memory. Here the one selected row holds 1, and the memory at the wrapped offset 0. It needs 9 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load

attend = load("vllm.v1.attention.ops.xpu_mla_sparse", "triton_bf16_mla_sparse_interface")

ROW = 2**31 // 576 + 1
memory = torch.empty(2**31 + (ROW + 1) * 576, dtype=torch.bfloat16)  # a wrapped read stays inside
memory[:2048] = 0
cache = memory[2**31 :].view(-1, 1, 576)
cache[ROW] = 1
rows = torch.tensor([[[ROW] + [-1] * 15]], dtype=torch.int32)

out, _, _ = attend(torch.zeros(1, 16, 576).bfloat16(), cache, rows, 1.0)
verdict("the output", out[0, 0, 0], 1)
