"""What SGLang's kernel files import from the rest of SGLang."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch

from oracle.runtimes.releases import Stubs
from oracle.runtimes.stand_ins import UNUSED, gpu

__all__ = ["STUBS", "as_rank"]


class Arch:
    """What the kernel files ask of `current_arch()`."""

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


def _tensor(values: object, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


STUBS: Stubs = {
    "sglang.kernels.arch": {"current_arch": Arch},
    "sglang.kernels.ops.layernorm.norm": UNUSED,
    "sglang.srt.arg_groups.choices": UNUSED,
    "sglang.srt.distributed.device_communicators.pynccl_allocator": UNUSED,
    "sglang.srt.distributed.device_communicators.triton_symm_mem_ag": UNUSED,
    "sglang.srt.environ": {"envs": mock.Mock(**{"SGLANG_FUSED_ROPE_KV_TILED.get": _never})},
    "sglang.srt.layers.dp_attention": UNUSED,
    "sglang.srt.mem_cache.memory_pool": UNUSED,
    "sglang.srt.model_executor.forward_context": UNUSED,
    "sglang.srt.model_executor.runner": UNUSED,
    "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context": UNUSED,
    "sglang.srt.runtime_context": UNUSED,
    "sglang.srt.utils": {
        **dict.fromkeys(("is_cpu", "is_hip", "is_gfx95_supported", "is_gfx1250_supported"), _never),
        "is_cuda": lambda: True,
        "get_current_device_stream_fast": None,
        "get_device_core_count": lambda index: gpu().multiprocessors,
    },
    "sglang.srt.utils.custom_op": {"register_custom_op": lambda function, **options: function},
    "sglang.srt.utils.device": {"async_h2d": _tensor},
}
