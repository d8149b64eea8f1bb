"""vLLM 0.36.0: FlashAttention 3 loses a head whose sink is far above the logits of its first keys.

It splits a long decode, and adds exp(sink - maximum) to the first split's sum, where the maximum
leaves the sink out. Once the sink leads by 89, that overflows: the split's LSE is infinite, and the
merge drops all other splits. Here the sink and the last key both have the logit 96, and the other
keys 0, so the output should be half of the last value. It needs a Hopper GPU.
"""

from _verdict import verdict

import sys
from pathlib import Path

import torch

from _kernel_files import ints, load

KEYS = 2048
q = torch.zeros(1, 1, 128, dtype=torch.bfloat16, device="cuda")
k, v = torch.zeros(2, KEYS // 16, 16, 1, 128, dtype=torch.bfloat16)
q[0, 0, 0], k[-1, -1, 0, 0], v[-1, -1, 0, 0] = 1, 96, 1
attend = load("vllm.vllm_flash_attn.flash_attn_interface", "flash_attn_varlen_func")
if sys.argv[1:]:  # an unzipped wheel
    torch.ops.load_library(Path(sys.argv[1], "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"))


def output(splits):
    cache = {"seqused_k": ints(KEYS), "block_table": ints(*range(KEYS // 16))[None]}
    options = {"softmax_scale": 1.0, "s_aux": q.new_full([1], 96), "num_splits": splits}
    return attend(q, k, v, 1, ints(0, 1), KEYS, fa_version=3, **cache, **options)[0, 0, 0]


print(f"In one split the output is {output(1).item()}")
verdict("the output with the default splits", output(0), 0.5)
