"""What SGLang's kernel files import from the rest of SGLang."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from oracle.declare import Unsupported
from oracle.runtimes.releases import Stubs
from oracle.runtimes.stand_ins import UNUSED, gpu, installed, sglang_jit

__all__ = ["STUBS", "as_rank"]


class Arch:
    """What the kernel files ask of `current_arch()`."""

    hip = None
    supports_cluster = property(lambda self: gpu().capability[0] >= 9)
    cuda = property(lambda self: self)
    props = property(lambda self: self)
    major = property(lambda self: gpu().capability[0])
    capability = property(lambda self: gpu().capability)
    supports_pdl = property(lambda self: _launches_early())

    def is_sm(self, major: int, minor: int | None = None) -> bool:
        return gpu().capability[0] == major and minor in (None, gpu().capability[1])

    def is_sm_at_least(self, major: int, minor: int = 0) -> bool:
        return gpu().capability >= (major, minor)


@contextlib.contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    """Make the loaded modules of context parallelism take this process for one of these ranks."""
    group = SimpleNamespace(attn_cp_rank=rank, attn_cp_size=ranks)
    with contextlib.ExitStack() as patches:
        for name in ("base", "interleave"):
            if module := sys.modules.get(f"sglang.srt.layers.cp.{name}"):
                patches.enter_context(mock.patch.object(module, "get_parallel", lambda: group))
        yield


def _never() -> bool:
    return False


def _launches_early() -> bool:
    """Whether a kernel may start before the last one ends, which the interpreter cannot do."""
    return gpu().capability[0] >= 9 and not triton.knobs.runtime.interpret


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _rearrange(x: torch.Tensor, pattern: str, n: int = 0) -> torch.Tensor:
    """The two uses that the scan of Mamba-2 has for einops."""
    if pattern == "... p n -> ... (p n)":
        return x.flatten(-2)
    if pattern == "... (p n) -> ... p n":
        return x.unflatten(-1, (-1, n))
    raise Unsupported("this call needs the package einops")


def _unregistered(function: object = None, **options: object) -> object:
    """As `register_custom_op`, which is a decorator with or without options."""
    return function or _unregistered


def _tensor(values: object, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


# The Mamba launchers select the device of their tensors, which torch's CPU module cannot do.
vars(torch.cpu).setdefault("device", lambda index: contextlib.nullcontext())

_OTHER_CHIPS = (
    *("is_cpu", "is_hip", "is_npu", "is_xpu", "cpu_has_amx_support"),
    *("is_gfx95_supported", "is_gfx1250_supported", "use_gfx115_kernels"),
)
_DEFAULTS = {
    "SGLANG_ENABLE_FP8_BLOCK_GEMV": False,
    "SGLANG_FUSED_ROPE_KV_TILED": False,
    "SGLANG_TOPK_V2_MODE": 1,
}
_ENVS = mock.Mock(**{f"{name}.get.return_value": value for name, value in _DEFAULTS.items()})

STUBS: Stubs = {
    **({} if installed("einops") else {"einops": {"rearrange": _rearrange}}),
    "sglang.kernels.arch": {"current_arch": Arch},
    "sglang.kernels.fused_op": {"BaseFusedOp": torch.nn.Module},
    "sglang.kernels.jit.utils": {
        **dict.fromkeys(("is_hip_runtime", "is_musa_runtime"), _never),
        "is_arch_support_pdl": _launches_early,
        "cache_once": functools.cache,
        "load_jit": sglang_jit.load_jit,
        "make_cpp_args": sglang_jit.make_cpp_args,
        "parallel_compile": lambda builds: [build() for build in builds],
    },
    "sglang.kernels.jit.utils.occupancy": {
        "get_max_active_clusters": sglang_jit.clusters,
        "NoSchedulableClustersError": LookupError,
    },
    "sglang.kernels.spec": dict.fromkeys(("CapabilityRequirement", "KernelBackend"), mock.Mock()),
    "sglang.kernels.ops.quantization.fp8_kernel": {"is_fp8_fnuz": _never},
    "sglang.srt.arg_groups.choices": UNUSED,
    "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": _never},
    "sglang.srt.distributed.device_communicators.pynccl_allocator": UNUSED,
    "sglang.srt.distributed.device_communicators.triton_symm_mem_ag": UNUSED,
    "sglang.srt.environ": {"envs": _ENVS},
    "sglang.srt.layers.dp_attention": UNUSED,
    "sglang.srt.mem_cache.memory_pool": UNUSED,
    "sglang.srt.model_executor.cuda_graph_config": {
        **dict.fromkeys(("Backend", "Phase"), mock.Mock()),
        "check_cuda_graph_backend": lambda phase, backend: False,
    },
    "sglang.srt.model_executor.forward_batch_info": UNUSED,
    "sglang.srt.model_executor.forward_context": UNUSED,
    "sglang.srt.model_executor.runner": UNUSED,
    "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context": UNUSED,
    "sglang.srt.runtime_context": UNUSED,
    "sglang.srt.utils": {
        **dict.fromkeys(_OTHER_CHIPS, _never),
        "cdiv": triton.cdiv,
        "next_power_of_2": triton.next_power_of_2,
        "device_context": _on,
        "get_device_sm": lambda: 10 * gpu().capability[0] + gpu().capability[1],
        "is_sm90_supported": lambda: gpu().capability[0] == 9,
        "print_info_once": print,
        "is_cuda": lambda: True,
        "get_current_device_stream_fast": None,
        "get_device_core_count": lambda index: gpu().multiprocessors,
    },
    "sglang.srt.utils.common": {"torch_release": tuple(map(int, torch.__version__.split(".")[:2]))},
    "sglang.srt.utils.custom_op": {"register_custom_op": _unregistered},
    "sglang.srt.utils.device": {"async_h2d": _tensor, "is_hip": _never},
}
