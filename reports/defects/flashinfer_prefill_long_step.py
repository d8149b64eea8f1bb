"""FlashInfer 0.7.8: attention on the fa2 backend wraps its offsets into q at 32 bits.

The kernel multiplies row numbers by q's stride in uint32. q is a view into the fused QKV, whose
rows have 10,240 elements in Llama 3 70B, so from token 419,431 of a step on it reads another
token's query. The decodes do the same. Here only the last query is not 0, and it picks the key
whose value is 1. Needs 16 GB.
"""

from _verdict import verdict

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper

from _kernel_files import ints

tokens = 419_432
q = torch.zeros(tokens, 80, 128, dtype=torch.bfloat16)[:, :64]
k, v = torch.zeros(2, 1, 16, 8, 128, dtype=torch.bfloat16)
q[-1], k[0, 1], v[0, 1] = 1, 1, 1
workspace = torch.zeros(2**27, dtype=torch.uint8)
prefill = BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
prefill.plan(ints(0, tokens), ints(0, 1), ints(0), ints(2), 64, 8, 128, 16, q_data_type=q.dtype)

verdict("the last token's output", prefill.run(q, (k, v))[-1].min(), 1)
