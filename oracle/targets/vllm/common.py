"""The release of vLLM that is checked, and what its kernels' declarations share."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from oracle.runtimes import releases
from oracle.runtimes.stand_ins.vllm import FP8, STUBS

release = releases.load("vllm", STUBS)


def homes(file: str) -> list[str]:
    return [f"vllm.v1.attention.ops.{file}", f"vllm.attention.ops.{file}"]


def launcher(name: str, *modules: str, since: str = "") -> Callable[..., Any] | None:
    """None in an old release that lacks the function, or lacks the argument `since`."""
    return None if release.predates(since or name, *modules) else lazy(name, *modules)


def lazy(name: str, *modules: str) -> Callable[..., Any]:
    """The function. Its file is imported at the first call, since a check needs few of them."""
    entry = functools.cache(lambda: release.entry(name, *modules))
    return lambda *args, **kwargs: entry()(*args, **kwargs)


ATTENTION = homes("triton_unified_attention")
LAYERS = "vllm.model_executor.layers"
MODELS = "vllm.models"
FLA = "vllm.third_party.flash_linear_attention.ops"
PAGE_IS_TILE = not release.mentions("TILE_SIZE", *ATTENTION)

HALVES = ["bfloat16", "float16"]
DTYPES = [*HALVES, "float32"]
PAGES = [16, 32, 48, 64, 128, 256]
HEAD_SIZES = [32, 64, 96, 128, 160, 192, 224, 256]
TF32 = {"operands": "tf32"}  # the default precision of Triton's dot
CONTRACT: dict[str, Any] = {"dtypes": DTYPES, "cache_dtypes": ["auto", FP8], "page_sizes": PAGES}
if PAGE_IS_TILE:
    CONTRACT |= {"dtypes": HALVES, "head_sizes": HEAD_SIZES, "page_sizes": [16, 32, 64, 128]}


def kind(cache: Tensor) -> str:
    return "fp8" if cache.dtype == FP8 else "auto"
