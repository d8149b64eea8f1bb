"""SGLang 1.0.1: `fast_topk` loses some of the best scores when over 4,096 are close to the k-th.

Its first pass sorts scores into bins by the 8 leading bits of their float16. The bin of the k-th
score is then refined in a buffer of 4,096 entries, and the candidates that do not fit are dropped
without an error. Here 16,384 different scores lie between 1 and 1.2. It needs a GPU, nvcc and
apache-tvm-ffi. Upstream: https://github.com/sgl-project/sglang/issues/36807
"""

from _verdict import verdict

import sys
from pathlib import Path

import torch

from _kernel_files import ints

scores = torch.linspace(1, 1.2, 16384, device="cuda")[None]
if sys.argv[1:]:  # an unzipped wheel: build the kernel as SGLang would
    from tvm_ffi.cpp import load_inline

    jit = Path(sys.argv[1], "sglang/kernels/jit").absolute()
    source = f"""#include "{jit}/csrc/elementwise/fast_topk.cuh"
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, (sglang::FastTopKKernel<512, false>::run));"""
    chip = "-DSGL_CUDA_ARCH={}{}0".format(*torch.cuda.get_device_capability())
    flags = [chip, "-std=c++20", "--expt-relaxed-constexpr", f"-I{jit}/include"]
    chosen = torch.empty(1, 512, dtype=torch.int32)
    module = load_inline("fast_topk", cuda_sources=source, extra_cuda_cflags=flags)
    module.run(scores, None, chosen, ints(16384))
else:
    from sglang.kernels.ops.attention.fast_topk import fast_topk

    chosen = fast_topk(scores, ints(16384), 512)

verdict("the number of right picks", (chosen >= 16384 - 512).sum(), 512)
