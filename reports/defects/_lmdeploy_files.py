"""Imports a launcher of lmdeploy's PyTorch engine, as `_kernel_files` does for the others."""

import enum
import logging
import sys
from types import SimpleNamespace

import _kernel_files

KERNELS = "lmdeploy.pytorch.kernels.cuda"
POLICIES = {"NONE": 0, "INT4": 4, "INT8": 8, "FP8": 16, "FP8_E5M2": 17, "TURBO_QUANT": 42}
SMALL_GPU = {"multi_processor_count": 8, "compute_capability": (9, 0), "warps_per_sm": 64}

if sys.argv[1:]:
    sys.modules["lmdeploy.messages"] = SimpleNamespace(QuantPolicy=enum.IntEnum("Policy", POLICIES))
    sys.modules["lmdeploy.utils"] = SimpleNamespace(get_logger=logging.getLogger)
if not _kernel_files.ON_GPU:
    device = SimpleNamespace(get_device_props=lambda index: SMALL_GPU, is_cuda=bool)
    sys.modules[f"{KERNELS}.utils"] = device


def load(module, name):
    launcher = _kernel_files.load(f"{KERNELS}.{module}", name)
    if not _kernel_files.ON_GPU:  # the interpreter cannot follow these two aliases
        import triton.language as tl

        launcher.__globals__.update(tl_log2=lambda x: tl.log2(x), tl_exp2=lambda x: tl.exp2(x))
    return launcher
