"""SGLang 1.0.1: the Triton backend multiplies a 16-bit cache by the checkpoint's KV scales.

An FP8 checkpoint with calibrated `k_scale` and `v_scale` loads them whatever `--kv-cache-dtype` is.
`set_kv_buffer` divides by them only when it converts to another dtype, but `forward_decode` and
`forward_extend` always pass them to the kernels, which always multiply. With a bfloat16 cache the
logits and the outputs are then wrong by those factors. The TRT-LLM MLA backend had the same fault:
https://github.com/sgl-project/sglang/pull/18396. Here the one cached value is 1.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

decode = load("sglang.kernels.ops.attention.decode_attention", "decode_attention_fwd")

q, out = torch.zeros(2, 1, 4, 128).half()
k_cache, v_cache = torch.ones(2, 1, 1, 128).half()  # as the write left them
workspace = torch.empty(1, 4, 8, 128), torch.empty(1, 4, 8), ints(8), 8
decode(q, k_cache, v_cache, out, ints(0, 1), ints(0).long(), *workspace, 128**-0.5, 0.05, 0.02)

verdict("the output", out[0, 0, 0], 1)
