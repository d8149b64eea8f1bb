"""The release of SGLang that is checked, and what its kernels' declarations share."""

from collections.abc import Callable
from typing import Any

import torch

from oracle import declare
from oracle.declare import Function
from oracle.runtimes import releases
from oracle.runtimes.stand_ins.sglang import STUBS

release = releases.load("sglang", STUBS)

OPS = "sglang.kernels.ops"
FP8 = torch.float8_e4m3fn
DTYPES = ["bfloat16", "float16", "float32"]
CACHES = ["auto", FP8, torch.float8_e5m2]


def kernel(op: str, /, **options: Any) -> Callable[[Function], Function]:
    """A step has some thousands of tokens, so its tensors stay far below 2^31 elements."""
    assumes = [*options.pop("assumes", ()), "small_tensors"]
    return declare.kernel(op, assumes=assumes, **options)
