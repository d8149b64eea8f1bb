"""lmdeploy 0.18.0: a layer with a sliding window of W attends to W + 1 keys.

The models pass the config's `sliding_window` to `Attention`, and the CUDA backend passes it on as
`window_size=(W, W)`. The kernels follow FlashAttention, where that counts the keys before the
query's own. So gpt-oss sees 129 keys and not 128, and Gemma, Mistral and Phi-3 see one too many
also. Passing W - 1 mends it. Here a query of gpt-oss has 200 keys with equal logits, and only the
129th from the end has a value.
"""

from _verdict import verdict

import torch

from _lmdeploy_files import load

attend = load("pagedattention", "flash_attn_with_kvcache")

q = torch.zeros(1, 8, 64).half()
k_cache, v_cache = torch.zeros(2, 4, 64, 1, 64).half()
v_cache.view(-1, 64)[200 - 129] = 129
out = attend(
    q, k_cache, v_cache, torch.tensor([200]), torch.arange(4)[None], window_size=(128, 128)
)

verdict("the output", out[0, 0, 0], 0)
