"""FlashInfer 0.7.8: `append_paged_kv_cache` cannot launch for 40 KV heads of 256, or 65 of 128.

One block holds all of a token's heads, at up to 32 threads each, and a block has at most 1,024
threads. 32 heads of 256 work. No limit is documented or checked.
"""

from _verdict import verdict

import torch
from flashinfer import append_paged_kv_cache

from _kernel_files import ints


def stored(heads):
    token = torch.ones(1, heads, 256, dtype=torch.bfloat16)
    k, v = torch.zeros(2, 1, 16, heads, 256, dtype=torch.bfloat16)
    append_paged_kv_cache(token, token, ints(0), ints(0), (k, v), ints(0), ints(0, 1), ints(1))
    return k[0, 0].min()


assert stored(32) == 1
try:
    result = stored(40)
except RuntimeError as error:
    print(error)
    result = torch.nan

verdict("the stored key", result, 1)
