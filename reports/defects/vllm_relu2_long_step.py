"""vLLM 0.36.0: the fused ReLU² and fp8 quantisation wraps its offsets at 32 bits.

`_relu_squared_static_fp8_quant_kernel` computes `program_id * BLOCK_SIZE` in int32. With the 30,720
lanes of Nemotron-H-47B's MLP that wraps in a step of over 69,905 tokens. A negative offset passes
the mask, so the kernel reads and writes before its tensors: an illegal memory access, or rows that
are never written. Here every input is 2. It needs a GPU with 7 GB.
"""

from _verdict import verdict

from types import SimpleNamespace

import torch

from _kernel_files import load, unless_illegal

x = torch.full((69_906, 30_720), 2.0, dtype=torch.bfloat16, device="cuda")
relu2 = load("vllm.model_executor.layers.fusion.relu2_fp8_quant", "relu_squared_static_fp8_quant")
relu2.__globals__["QuantizedActivation"] = SimpleNamespace  # `load` may have mocked it
layer = SimpleNamespace(input_scale=torch.ones(1))

verdict("the last code", unless_illegal(lambda: relu2(x, layer).data[-1, -1]), 4)
