"""IPEX 2.8.0 with AVX-512: float32 is rounded twice on its way into an fp8 cache.

2.2501 lies between the e5m2 values 2 and 2.5, nearer to the second, which torch's cast gives. In
float16 it becomes the tie 2.25, and that goes to the even 2. ATEN_CPU_CAPABILITY=avx2 gives 2.5.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, PagedAttention, ints

row = torch.full((1, 1, 64), 2.2501)
k, v = torch.zeros(2, 1, 1, 16, 64).to(torch.float8_e5m2)
PagedAttention.reshape_and_cache(row, row, k, v, ints(0), "fp8", 1.0, 1.0)
verdict(f"{VERSION}: the stored key", k.float()[0, 0, 0, 0], 2.5)
