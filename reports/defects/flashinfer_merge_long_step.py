"""FlashInfer 0.7.8: `merge_states` wraps its offsets at 32 bits.

The kernel computes `(pos * num_index_sets + i) * num_heads * head_dim` in uint32. With 8 parts of
32 heads of 128 that wraps from token 131,072 on, which then merges the parts of token 0. Here that
token's values are all 1, and the others 0. Needs 10 GB.
"""

from _verdict import verdict

import torch
from flashinfer import merge_states

torch.set_default_device("cuda")
outs = torch.zeros(2**17 + 1, 8, 32, 128, dtype=torch.bfloat16)
outs[-1] = 1
merged, _ = merge_states(outs, torch.zeros(outs.shape[:3]))

verdict("the last token's output", merged[-1].min(), 1)
