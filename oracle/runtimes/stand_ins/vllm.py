"""What vLLM's kernel files import from the rest of vLLM."""

import contextlib
import enum
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from oracle.runtimes.releases import Stubs
from oracle.runtimes.stand_ins import UNUSED, gpu, installed

__all__ = ["FP8", "STUBS", "Platform"]

FP8 = torch.float8_e4m3fn  # the backends view every 8-bit float cache as this
QuantMode = enum.IntEnum(
    "QuantMode",
    "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD",
    start=0,
)


class Capability(NamedTuple):
    major: int
    minor: int


class Platform:
    """What the kernel files ask of `current_platform`."""

    def get_device_capability(self, device: int = 0) -> Capability:
        return Capability(*gpu().capability)

    def get_device_name(self, device: int = 0) -> str:
        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else "NVIDIA H100"

    def has_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return gpu().capability >= divmod(capability, 10)

    def is_device_capability_family(self, capability: int, device_id: int = 0) -> bool:
        return gpu().capability[0] == capability // 10

    def is_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return gpu().capability == divmod(capability, 10)

    def is_arch_support_pdl(self) -> bool:
        return self.has_device_capability(90)

    def is_cpu(self) -> bool:
        return False

    def is_cuda_alike(self) -> bool:
        return True

    def is_cuda(self) -> bool:
        return not self.is_rocm()

    def is_rocm(self) -> bool:
        return torch.version.hip is not None

    def is_xpu(self) -> bool:
        return False

    def num_compute_units(self, device_id: int = 0) -> int:
        return gpu().multiprocessors

    def supports_fp8(self) -> bool:
        return self.has_device_capability(89)

    def is_fp8_fnuz(self) -> bool:
        return False

    def fp8_dtype(self) -> torch.dtype:
        return FP8


class CustomOp:
    """The base of the layers that share a file with a kernel."""

    @staticmethod
    def register(name: str) -> Callable[[type], type]:
        return lambda layer: layer


class Workspace:
    """Hands out buffers. Those whose size is another module's constant have no part in a call."""

    def get_simultaneous(self, *wanted: tuple[tuple[int, ...], torch.dtype]) -> list[torch.Tensor]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        shapes = [([n for n in shape if isinstance(n, int)], dtype) for shape, dtype in wanted]
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in shapes]


def _is_quantised(cache_dtype: str) -> bool:
    return cache_dtype.startswith("fp8")


def _never(*args: object) -> bool:
    return False


_UNUSED_MODULES = """
    _custom_ops compilation.breakable_cudagraph config distributed
    distributed.device_communicators.cuda_wrapper distributed.parallel_state forward_context ir
    model_executor.determinism.batch_invariant_configs model_executor.layers.fused_moe.config
    model_executor.layers.fused_moe.modular_kernel
    model_executor.layers.fused_moe.moe_align_block_size model_executor.layers.indexer_topk
    model_executor.layers.linear model_executor.layers.rotary_embedding.base
    model_executor.layers.rotary_embedding.yarn_scaling_rope triton_utils.allocation
    utils.flashinfer utils.import_utils utils.nccl v1.attention.backend
    v1.attention.backends.mla.indexer v1.attention.ops.common v1.attention.ops.cp_common
    v1.attention.ops.mxfp4_mla.read v1.attention.ops.pcp v1.conf_compute_utils
    v1.kv_offload.cpu.engines.base v1.kv_offload.cpu.engines.factory
    v1.kv_offload.cpu.engines.torch v1.kv_offload.cpu.platforms.base v1.worker.ubatching
"""
STUBS: Stubs = {
    **{f"vllm.{name}": UNUSED for name in _UNUSED_MODULES.split()},
    **({} if installed("einops") else {"einops": UNUSED}),
    "vllm.envs": {"VLLM_BATCH_INVARIANT": False, "VLLM_TUNED_CONFIG_FOLDER": None},
    "vllm.logger": {"init_logger": lambda name: mock.Mock()},
    "vllm.platforms": {"current_platform": Platform(), "CpuArchEnum": None},
    "vllm.platforms.rocm": dict.fromkeys(
        ("on_rdna", "on_gfx115x", "use_rocm_custom_paged_attention"), _never
    ),
    "vllm.triton_utils": {
        **{"tl": tl, "triton": triton, "tldevice": libdevice, "HAS_TRITON": True, **UNUSED},
        **{"LOG2E": 1 / math.log(2), "LOGE2": math.log(2)},
        "use_tensor_descriptor": bool,  # on NVIDIA's GPUs, only if the caller asks for them
    },
    "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
    "vllm.utils.math_utils": {
        "cdiv": triton.cdiv,
        "round_up": lambda n, step: n + -n % step,
        "RCP_LN2": 1 / math.log(2),
        "next_power_of_2": triton.next_power_of_2,
        "largest_power_of_2_divisor": lambda n: n & -n,
    },
    "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": lambda: gpu().shared_memory},
    "vllm.utils.platform_utils": {"num_compute_units": lambda *_: gpu().multiprocessors, **UNUSED},
    "vllm.utils.torch_utils": {
        "async_tensor_h2d": torch.as_tensor,
        "is_quantized_kv_cache": _is_quantised,
        **UNUSED,
    },
    "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1, **UNUSED},
    "vllm.v1.worker.workspace": {"current_workspace_manager": Workspace},
    "vllm.v1.kv_cache_interface": {
        "KVQuantMode": QuantMode,
        "is_quantized_kv_cache": _is_quantised,
        **UNUSED,
    },
    "vllm.model_executor.layers.fusion.quant_activation": {"QuantizedActivation": SimpleNamespace},
    "vllm.model_executor.custom_op": {"CustomOp": CustomOp},
    "vllm.model_executor.layers.fused_moe.activation": {
        "MoEActivation": mock.Mock(),
        **UNUSED,
    },
    "vllm.model_executor.layers.fused_moe.utils": {"resolve_moe_use_td": _never, **UNUSED},
    "vllm.model_executor.layers.quantization.utils.quant_utils": {
        "FP8_DTYPE": FP8,
        "get_fp8_min_max": lambda: (torch.finfo(FP8).min, torch.finfo(FP8).max),
        **UNUSED,
    },
}
