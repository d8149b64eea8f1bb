"""vLLM 0.35.0: FlashAttention 3 returns an infinite LSE when a sink leads the logits by 89 or more.

The engine's merge takes +inf for an empty state. Here the logit is -100, and the sink is 0.
It needs a Hopper GPU.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

flash = load("vllm.vllm_flash_attn.flash_attn_interface", "flash_attn_varlen_func")

q, cache = torch.full((1, 1, 64), -12.5).bfloat16(), torch.ones(1, 16, 1, 64).bfloat16()
batch = {"seqused_k": ints(1), "block_table": ints([0]), "s_aux": torch.zeros(1).bfloat16()}
_, lse = flash(q, cache, cache, 1, ints(0, 1), 1, **batch, return_softmax_lse=True, fa_version=3)

verdict("the LSE", lse[0, 0], 0)
