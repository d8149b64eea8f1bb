"""Imports a function of vLLM or SGLang for the scripts beside this file. It uses no oracle code.

The engine is the installed one or, if a script is given a folder, the wheel unzipped there. That
needs only torch and Triton: the kernel files run unedited, and the rest of the engine is left out.
Without a GPU they run in Triton's stock interpreter, which needs Triton 3.9.
"""

import importlib
import math
import os
import sys
from collections import namedtuple
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

_OTHER_VLLM = """
    config distributed utils.import_utils v1.attention.backend v1.attention.ops.cp_common
    v1.worker.ubatching utils.torch_utils model_executor.layers.linear
    model_executor.layers.fusion.quant_activation
"""
ON_GPU = torch.cuda.is_available()
os.environ.update(VLLM_NO_USAGE_STATS="1", TRITON_INTERPRET=str(int(not ON_GPU)))
torch.set_default_device("cuda" if ON_GPU else "cpu")


def load(module, name):
    print("On", torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter")
    if sys.argv[1:]:
        _isolate(Path(sys.argv[1]), module.partition(".")[0])
    return getattr(importlib.import_module(module), name)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def unless_illegal(call):
    """The number that `call` gives, or NaN if the GPU stops it."""
    try:
        return call().item()
    except RuntimeError as error:
        if "illegal memory access" not in str(error):
            raise
        print("It made an illegal memory access")
        return math.nan


def _isolate(folder, engine):
    """Every folder becomes an empty package, and what asks about the platform gets a mock."""
    import triton
    import triton.language as tl

    for path in (folder / engine).glob("**/"):
        package = ModuleType(".".join(path.relative_to(folder).parts))
        package.__path__ = [str(path)]
        sys.modules[package.__name__] = package
    platform = MagicMock(fp8_dtype=lambda: torch.float8_e4m3fn, is_rocm=bool, is_xpu=bool)
    platform.is_device_capability_family = lambda capability: capability == 90
    platform.get_device_capability = lambda *_: namedtuple("Capability", "major minor")(9, 0)
    hopper = MagicMock(is_sm=lambda major, minor=0: major == 9)
    whole_numbers = {"cdiv": triton.cdiv, "next_power_of_2": triton.next_power_of_2}
    contents = {
        "vllm._custom_ops": {},
        **{f"vllm.{name}": {} for name in _OTHER_VLLM.split()},
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.logger": {},
        "vllm.model_executor.layers.quantization.utils.quant_utils": {
            "get_fp8_min_max": lambda: (-448.0, 448.0)
        },
        "vllm.platforms": {"current_platform": platform},
        "vllm.platforms.rocm": {"on_rdna": bool, "use_rocm_custom_paged_attention": lambda *_: 0},
        "vllm.triton_utils": {
            "tl": tl,
            "triton": triton,
            "LOG2E": 1 / math.log(2),
            "LOGE2": math.log(2),
        },
        "vllm.utils.math_utils": {"RCP_LN2": 1 / math.log(2), **whole_numbers},
        "vllm.utils.platform_utils": {"num_compute_units": lambda *_: 132},
        "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": lambda: 232_448},
        "vllm.v1.kv_cache_interface": {"KVQuantMode": MagicMock(NONE=0)},
        "sglang.kernels.arch": {"current_arch": lambda: hopper},
        "sglang.kernels.ops.layernorm.norm": {},
        "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": bool},
        "sglang.srt.environ": {},
        "sglang.srt.model_executor.runner": {},
        "sglang.srt.runtime_context": {},
        "sglang.srt.utils": {"is_hip": bool, "use_gfx115_kernels": bool},
        "sglang.srt.utils.common": {"torch_release": (2, 4)},
        "sglang.srt.utils.custom_op": {},
    }
    if engine == "vllm":
        contents["einops"] = {}
    sys.modules.update({name: MagicMock(**values) for name, values in contents.items()})
