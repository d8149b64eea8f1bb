"""The release of vLLM that is checked, and what its kernels' declarations share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oracle import declare
from oracle.runtimes import releases
from oracle.runtimes.stand_ins.vllm import FP8, STUBS

release = releases.load("vllm", STUBS)


def kernel(op: str, *, assumes: Sequence[str] = (), **options: Any) -> Callable[[Any], Any]:
    """By default the scheduler ends a step at 16,384 tokens or fewer, so activations are small."""
    return declare.kernel(op, assumes=[*assumes, "small_tensors"], **options)


def homes(file: str) -> list[str]:
    return [f"vllm.v1.attention.ops.{file}", f"vllm.attention.ops.{file}"]


def launcher(name: str, *modules: str, since: str = "") -> Any:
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
# A GPU compiles for each window, so there it gets two of models and one that cuts a tile.
WINDOWS: dict[str, Any] = {"windows": [7, 128, 1024]} if torch.cuda.is_available() else {}
CONTRACT: dict[str, Any] = {"dtypes": DTYPES, "cache_dtypes": ["auto", FP8], "page_sizes": PAGES}
if PAGE_IS_TILE:
    CONTRACT |= {"dtypes": HALVES, "head_sizes": HEAD_SIZES, "page_sizes": [16, 32, 64, 128]}


def kind(cache: Tensor) -> str:
    return "fp8" if cache.dtype == FP8 else "auto"


def few_drafts(drafts: int) -> bool:
    """The kernels are compiled for each number of drafts. These are the usual ones."""
    return drafts in (2, 3, 4)
