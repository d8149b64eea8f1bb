"""IPEX 2.8.0 on a CPU with AVX2: interleaved RoPE is wrong in the last lanes of a head of 120.

The angle is 0, so the rotation should change nothing. Heads of 112 and of 128 are right.
"""

from _verdict import verdict

import intel_extension_for_pytorch as ipex
import torch

for head in (112, 128, 120):
    before = torch.arange(1, head + 1, dtype=torch.bfloat16).view(1, 1, head)
    q, k, cos = before.clone(), before.clone(), torch.ones(1, head // 2)
    ipex.llm.functional.rotary_embedding(q, k, 0 * cos, cos, head, False)
    print(f"A head of {head} ends with {q[0, 0, -10:].tolist()}")
verdict(f"IPEX {ipex.__version__}: the last lane", q[0, 0, -1], 120)
