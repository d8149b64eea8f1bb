"""SGLang 1.0.1: interleaved multimodal RoPE reads past the end of its table of cosines and sines.

It loads half a head of each, where a row has half the rotary size. The values are not used, but at
the last positions the load leaves the table. Here heads of 256 turn 64 lanes, and the table ends
where its allocation does: on a GPU that is an illegal access, and on a CPU a segmentation fault.
GLM's map of axes is read past its end in the same way.
Upstream: https://github.com/sgl-project/sglang/pull/30123
"""

from _verdict import verdict

import ctypes
import mmap
import os
import re
import subprocess
import sys

import torch

from _kernel_files import ON_GPU, load

ROWS = 8192  # of 64 float32: 2 MiB, a whole page of the GPU


def table():
    if ON_GPU:
        return torch.ones(ROWS, 64)
    memory = torch.frombuffer(mmap.mmap(-1, 2 * ROWS * 256), dtype=torch.float32).view(2, ROWS, 64)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[1].data_ptr()), ROWS * 256, 0)
    return memory[0]


def fails_at(position):
    """In a new process, in which each tensor has an allocation of its own."""
    variables = os.environ | {"POSITION": str(position), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    child = subprocess.run([sys.executable, *sys.argv], env=variables, capture_output=True)
    print(
        f"position {position}: status {child.returncode}",
        *re.findall(b"CUDA error.*", child.stderr)[:1],
    )
    return child.returncode != 0


if "POSITION" in os.environ:
    rope = load("sglang.kernels.ops.attention.rotary_triton", "triton_mrope_fused")
    q, k = torch.ones(2, 1, 256).half()
    positions = torch.full((3, 1), int(os.environ["POSITION"]))
    rope(q, k, table(), positions, [11, 11, 10], 256, 64, True, False, True, None)
    q.cpu()
else:
    assert not fails_at(0), "the kernel does not run here"
    verdict("the number of crashes", fails_at(ROWS - 1), 0)
