"""vLLM 0.36.0: the int8 quantisation of a MoE's activations wraps its offsets at 32 bits.

`_per_token_quant_int8` computes `row_id * stride_x` in int32. Between the experts' two products
there is a row for each token and each of its experts: 8 rows of 2,048 in DeepSeek R1. So a step of
over 131,072 tokens reads and writes before its tensors: an illegal memory access, or rows that are
never written. Here every input is 1. It needs a GPU with 7 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load, unless_illegal

x = torch.ones(131_073 * 8, 2048, dtype=torch.bfloat16, device="cuda")
quantise = load("vllm.model_executor.layers.quantization.utils.int8_utils", "per_token_quant_int8")

verdict("the last code", unless_illegal(lambda: quantise(x)[0][-1, -1]), 127)
