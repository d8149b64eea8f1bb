"""The vLLM target with `stride: tl.int64` ignored, as Triton's stock interpreter ignores it.

This is not the kernel that a GPU runs: see compiled_offsets.py. `VLLM_RELEASE` names the release.
"""

import importlib
import os

import triton.language as tl
from triton.runtime.jit import KernelInterface

from oracle.runtimes import releases

releases.request("vllm", os.environ["VLLM_RELEASE"])
vllm = importlib.import_module("oracle.targets.vllm.attention")

for value in vllm.unified_attention.__globals__.values():
    if isinstance(value, KernelInterface):
        annotations = value.fn.__annotations__
        for name in [name for name, kind in annotations.items() if kind is tl.int64]:
            del annotations[name]

paged_attention = vllm.paged_attention
