"""vLLM 0.36.0: `mxfp8_e4m3_quant_dequant` wraps its offsets at 32 bits.

Its kernel multiplies int32 row numbers by the rows' stride. The Marlin experts call it in place, on
a row for each token and each of its experts. Past 2^31 elements it rounds other memory and leaves
its own rows. Here every input is 16.5, which e4m3 rounds to 16. It needs a GPU with 9 GB.
"""

from _verdict import verdict

import torch

from _kernel_files import load

ROWS, WIDTH = 2**20 + 4, 2048
memory = torch.full((2**31 + ROWS * WIDTH,), 16.5, dtype=torch.bfloat16, device="cuda")
x = memory[2**31 :].view(ROWS, WIDTH)  # a wrapped access stays inside
MODULE = "vllm.model_executor.layers.quantization.utils.mxfp8_utils"

load(MODULE, "mxfp8_e4m3_quant_dequant")(x, out=x)
print(f"The first row is {x[0, 0]:g}")
verdict("the last row", x[-1, 0], 16)
