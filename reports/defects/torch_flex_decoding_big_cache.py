"""torch 2.11.0 on an H200: `flex_attention` does not compile for one query on 2^31 elements.

With 64-bit indices the decoding kernel mixes int32 and int64, which Triton refuses. Needs 5 GB.
"""

from _verdict import verdict

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

blocks = 2**14 + 1
cache = torch.ones(1, 8, blocks * 128, 128, dtype=torch.bfloat16, device="cuda")
q = cache.new_zeros(1, 8, 1, 128)
indices = torch.zeros(1, 1, 1, blocks, dtype=torch.int32, device="cuda")
mask = BlockMask.from_kv_blocks(indices.new_ones(1, 1, 1), indices, seq_lengths=(1, blocks * 128))

try:
    out = torch.compile(flex_attention)(q, cache, cache, block_mask=mask)[0, 0, 0, 0].item()
except torch._inductor.exc.InductorError as error:
    print(str(error).partition("Set TORCH")[0][-300:])
    out = float("nan")
verdict(f"torch {torch.__version__}: the output", out, 1)
