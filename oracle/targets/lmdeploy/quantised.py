"""lmdeploy's attention on caches of 8 and 4 bits, whose rows each have a scale and a zero point."""

from typing import Any

import torch
from torch import Tensor

from oracle.runtimes.stand_ins.lmdeploy import QuantPolicy
from oracle.targets.lmdeploy.attention import MODELS, earlier_keys, paged
from oracle.targets.lmdeploy.common import kernel

CODED: dict[str, Any] = MODELS | {
    "cache_dtypes": ["int8", "int4"],
    "heads": [(32, 8), (28, 4)],
    "head_sizes": [96, 128],
    "windows": [128],
    "supports": lambda window: window != 1,
    "assumes": [*MODELS["assumes"], "small_pool"],  # the adapter converts the whole pool
}


def converted(cache: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """As lmdeploy keeps them: codes without a sign, and lanes i and i + head / 2 in one byte."""
    if cache.dtype == torch.int8:
        return cache.view(torch.uint8) ^ 128, torch.stack([scales, 128 + 0 * scales], -1)
    low, high = torch.stack([cache & 15, cache >> 4], -1).flatten(-2).chunk(2, -1)
    bits = scales.view(torch.int32)
    return low | high << 4, torch.stack([(bits & ~15).view(torch.float32), bits & 15], -1)


# fmt: off
@kernel("paged_attention", **CODED)
def coded_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale_cache: Tensor, v_scale_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, scale: float, window: int | None, sinks: Tensor | None,
) -> Tensor:
    k, k_scales = converted(k_cache, k_scale_cache)
    v, v_scales = converted(v_cache, v_scale_cache)
    return paged(
        q, k, v, seq_lens, block_table, softmax_scale=scale, window_size=earlier_keys(window),
        sinks=sinks, k_scales_zeros=k_scales, v_scales_zeros=v_scales,
        quant_policy=QuantPolicy.INT8 if k_cache.dtype == torch.int8 else QuantPolicy.INT4,
    )
