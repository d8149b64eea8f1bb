"""SGLang 1.0.1: with an fp8 cache, Triton extend cannot compile for a layer that shares its keys.

Such a layer, as in Gemma 4 E4B, passes no k and v, so `forward_extend` takes the new tokens' rows
out of the cache, and passes them on still in fp8. The kernel then multiplies a 16-bit q by them,
which Triton refuses. The interpreter does not, so this needs a GPU.
Upstream: https://github.com/sgl-project/sglang/issues/22277
"""

from _verdict import verdict

import torch
from triton.compiler.errors import CompilationError

from _kernel_files import ints, load

extend = load("sglang.kernels.ops.attention.extend_attention", "extend_attention_fwd")

q, out = torch.zeros(2, 2, 8, 256, device="cuda").bfloat16()
k_cache, v_cache = torch.ones(2, 2, 2, 256).to(torch.float8_e4m3fn)
batch = ints(0, 2), ints(0, 0), ints(0).long()  # two new tokens, and no prefix
errors = 0
try:
    extend(q, k_cache, v_cache, out, k_cache, v_cache, *batch, None, True, None, 2, 1.0, 1.0)
except CompilationError as error:
    print(str(error).splitlines()[-1])
    errors += 1

verdict("the number of errors", errors, 0)
