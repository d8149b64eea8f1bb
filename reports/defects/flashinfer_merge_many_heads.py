"""FlashInfer 0.7.8: `merge_state` cannot launch for DeepSeek's 128 heads of 128.

One block holds all of a token's heads, at 16 threads each, and a block has at most 1,024 threads.
64 heads work. No limit is documented or checked.
"""

from _verdict import verdict

import torch
from flashinfer import merge_state

torch.set_default_device("cuda")


def merged(heads):
    out, lse = torch.ones(1, heads, 128, dtype=torch.bfloat16), torch.zeros(1, heads)
    return merge_state(out, lse, out, lse)[0].min()


assert merged(64) == 1
try:
    result = merged(128)
except RuntimeError as error:
    print(error)
    result = torch.nan

verdict("the merge of two states of ones", result, 1)
