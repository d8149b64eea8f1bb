"""The release of lmdeploy that is checked, and what its kernels' declarations share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle import declare
from oracle.declare import Function
from oracle.runtimes import releases
from oracle.runtimes.stand_ins.lmdeploy import STUBS, QuantPolicy

release = releases.load("lmdeploy", STUBS)

CUDA = "lmdeploy.pytorch.kernels.cuda"
POLICIES = {torch.float8_e4m3fn: QuantPolicy.FP8, torch.float8_e5m2: QuantPolicy.FP8_E5M2}
PAGE = 64  # the default of --cache-block-seq-len


def quantised(cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> dict[str, Any]:
    """The keywords by which a launcher is told the cache's format."""
    policy = POLICIES.get(cache.dtype, QuantPolicy.NONE)
    return {"quant_policy": policy, "k_scales_zeros": k_scale, "v_scales_zeros": v_scale}


def kernel(op: str, /, **options: Any) -> Callable[[Function], Function]:
    """A step has some thousands of tokens, so its tensors stay far below 2^31 elements."""
    assumes = [*options.pop("assumes", ()), "small_tensors"]
    return declare.kernel(op, assumes=assumes, **options)
