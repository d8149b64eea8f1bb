"""Import one launcher from an engine's wheel, without the engine."""

import functools
import importlib
from collections.abc import Callable

from torch import Tensor

from oracle.declare import choose
from oracle.runtimes import releases


def launcher(release: str, path: str) -> Callable[..., object]:
    """`launcher("vllm@0.36.0", "v1.sample.ops.topk_topp_triton:apply_top_k_top_p_triton")`.

    Without a version, it comes from the engine that is installed.
    """
    engine, _, version = release.partition("@")
    module, _, name = path.partition(":")
    choose("engine", engine, ["vllm", "sglang", "lmdeploy"])
    if version:
        releases.request(engine, version)
    return _loaded(engine).function(name, f"{engine}.{module}")


@functools.cache
def _loaded(engine: str) -> releases.Release:
    return releases.load(engine, importlib.import_module(f"{__package__}.{engine}").STUBS)


class _Cuda(Tensor):
    is_cuda, is_cpu = True, False


def as_if_cuda(tensor: Tensor) -> Tensor:
    """The same memory, for a launcher that asserts `is_cuda` and would run in the interpreter."""
    return tensor if tensor.is_cuda else tensor.as_subclass(_Cuda)
