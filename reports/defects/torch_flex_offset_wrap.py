"""torch 2.11.0 on an H200: compiled `flex_attention` wraps offsets into K and V at 32 bits.

The cache is token-major, as vLLM's is, and the block mask names only its last 128 tokens, which
start at element 2^32. Their values are 1, and the kernel reads the zeros at the start. Needs 9 GB.
"""

from _verdict import verdict

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

blocks = 2**15 + 1
cache = torch.zeros(1, blocks * 128, 8, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
cache[:, :, -128:] = 1
q = cache.new_zeros(1, 8, 128, 128)
indices = torch.full((1, 1, 1, blocks), blocks - 1, dtype=torch.int32, device="cuda")
mask = BlockMask.from_kv_blocks(indices.new_ones(1, 1, 1), indices)

out = torch.compile(flex_attention)(q, cache, cache, block_mask=mask)[0, 0, 0, 0].item()
verdict(f"torch {torch.__version__}: the output", out, 1)
