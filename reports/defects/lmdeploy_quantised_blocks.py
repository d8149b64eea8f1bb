"""lmdeploy 0.18.0: on a quantised cache, a decode of several tokens a sequence computes one.

SDAR decodes a block of 4 tokens in each step. `_fwd_grouped_split_kernel` takes that count as
`seq_len`, but `_fwd_grouped_split_quant_kernel` does not: it takes row b of q for sequence b, and
the other rows of the result come from memory that was never written. Nothing refuses SDAR with a
`quant_policy`. Here two sequences have only the values 1 and 2, in an int8 cache. The second
token of the first sequence is given the keys and values of the second.
"""

from _verdict import verdict

import torch

from _lmdeploy_files import load

attend = load("pagedattention", "flash_attn_with_kvcache")

q = torch.zeros(2 * 4, 4, 128).half()
k_cache, v_cache = torch.ones(2, 2, 64, 1, 128, dtype=torch.uint8)
v_cache[1] = 2
scales = torch.tensor([1.0, 0.0]).half().repeat(2, 64, 1, 1)  # each row's scale and zero point
lengths, table = torch.tensor([8, 8]), torch.tensor([[0], [1]])
out = attend(
    q, k_cache, v_cache, lengths, table,
    max_seqlen_q=4, k_scales_zeros=scales, v_scales_zeros=scales, quant_policy=8,
)  # fmt: skip

verdict("the second token's output", out[1, 0, 0], 1)
