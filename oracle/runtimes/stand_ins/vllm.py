"""What vLLM's kernel files import from the rest of vLLM."""

import contextlib
import enum
import math
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl

from oracle.runtimes.releases import Stubs
from oracle.runtimes.stand_ins import UNUSED, gpu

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

    def has_device_capability(self, capability: int) -> bool:
        return gpu().capability >= divmod(capability, 10)

    def is_device_capability_family(self, capability: int) -> bool:
        return gpu().capability[0] == capability // 10

    def is_device_capability(self, capability: int) -> bool:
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


STUBS: Stubs = {
    "vllm._custom_ops": UNUSED,
    "vllm.envs": {"VLLM_BATCH_INVARIANT": False, "VLLM_TUNED_CONFIG_FOLDER": None},
    "vllm.ir": UNUSED,
    "vllm.logger": {"init_logger": lambda name: mock.Mock()},
    "vllm.platforms": {"current_platform": Platform(), "CpuArchEnum": None},
    "vllm.platforms.rocm": {"on_rdna": _never, "use_rocm_custom_paged_attention": _never},
    "vllm.triton_utils": {
        **{"tl": tl, "triton": triton, "HAS_TRITON": True, **UNUSED},
        "use_tensor_descriptor": bool,  # on NVIDIA's GPUs, only if the caller asks for them
    },
    "vllm.triton_utils.allocation": UNUSED,
    "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
    "vllm.utils.math_utils": {
        "cdiv": triton.cdiv,
        "round_up": lambda n, step: n + -n % step,
        "RCP_LN2": 1 / math.log(2),
        "next_power_of_2": triton.next_power_of_2,
        "largest_power_of_2_divisor": lambda n: n & -n,
    },
    "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": lambda: gpu().shared_memory},
    "vllm.utils.nccl": UNUSED,
    "vllm.utils.platform_utils": {"num_compute_units": lambda *_: gpu().multiprocessors, **UNUSED},
    "vllm.utils.torch_utils": {
        "async_tensor_h2d": torch.as_tensor,
        "is_quantized_kv_cache": _is_quantised,
        **UNUSED,
    },
    "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1, **UNUSED},
    "vllm.compilation.breakable_cudagraph": UNUSED,
    "vllm.config": UNUSED,
    "vllm.distributed": UNUSED,
    "vllm.distributed.parallel_state": UNUSED,
    "vllm.forward_context": UNUSED,
    "vllm.model_executor.layers.indexer_topk": UNUSED,
    "vllm.v1.attention.backends.mla.indexer": UNUSED,
    "vllm.v1.attention.ops.common": UNUSED,
    "vllm.v1.attention.ops.mxfp4_mla.read": UNUSED,
    "vllm.v1.attention.ops.pcp": UNUSED,
    "vllm.v1.conf_compute_utils": UNUSED,
    "vllm.v1.worker.workspace": {"current_workspace_manager": Workspace},
    "vllm.v1.kv_cache_interface": {
        "KVQuantMode": QuantMode,
        "is_quantized_kv_cache": _is_quantised,
    },
    "vllm.model_executor.custom_op": {"CustomOp": CustomOp},
    "vllm.model_executor.determinism.batch_invariant_configs": UNUSED,
    "vllm.model_executor.layers.fused_moe.activation": {
        "MoEActivation": mock.Mock(),
        **UNUSED,
    },
    "vllm.model_executor.layers.fused_moe.config": UNUSED,
    "vllm.model_executor.layers.fused_moe.modular_kernel": UNUSED,
    "vllm.model_executor.layers.fused_moe.moe_align_block_size": UNUSED,
    "vllm.model_executor.layers.fused_moe.utils": {"resolve_moe_use_td": _never, **UNUSED},
    "vllm.model_executor.layers.rotary_embedding.base": UNUSED,
    "vllm.model_executor.layers.rotary_embedding.yarn_scaling_rope": UNUSED,
    "vllm.model_executor.layers.quantization.utils.quant_utils": {
        "FP8_DTYPE": FP8,
        "get_fp8_min_max": lambda: (torch.finfo(FP8).min, torch.finfo(FP8).max),
    },
}
