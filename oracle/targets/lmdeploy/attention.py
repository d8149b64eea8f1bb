"""lmdeploy's attention, called as `TritonAttentionImpl` calls it."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from oracle.declare import Unsupported
from oracle.targets.lmdeploy.common import CUDA, PAGE, POLICIES, kernel, quantised, release

paged = release.entry("flash_attn_with_kvcache", f"{CUDA}.pagedattention")
varlen = release.entry("flash_attn_varlen_func", f"{CUDA}.flashattention")
flatten = release.entry("flatten_kv_cache", f"{CUDA}.flatten_kv_cache")

# The kernels are compiled for each size, so the sizes are those of models.
MODELS: dict[str, Any] = {
    "page_sizes": [PAGE],
    "heads": [(32, 8), (28, 4), (8, 8)],
    "head_sizes": [64, 96, 128, 256],
    "assumes": ["finite_unused_slots", "finite_outside_window", "no_empty_sequences"],
}
WINDOWED = MODELS | {"windows": [20, 128], "softcaps": [50], "supports": lambda window: window != 1}
FP8 = {"cache_dtypes": list(POLICIES), "heads": [(32, 8)], "head_sizes": [128]}
TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
PLAIN: dict[str, Any] = {"k_scale_tensor": None, "v_scale_tensor": None}


def flash(*arguments: object, **options: object) -> Tensor:
    if TRITON > (3, 7):
        raise Unsupported("lmdeploy needs Triton 3.7 or earlier, for this kernel's block pointers")
    return varlen(*arguments, **options)


def earlier_keys(window: int | None) -> int | None:
    """The kernels' window leaves out the query's own key, as FlashAttention's does."""
    return window and window - 1


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def attend_paged(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    scale: float, window: int | None, softcap: float | None, sinks: Tensor | None,
    k_scale_tensor: Tensor | None, v_scale_tensor: Tensor | None,
) -> Tensor:
    return paged(
        q, k_cache, v_cache, seq_lens, block_table, softmax_scale=scale, softcap=softcap,
        window_size=earlier_keys(window), sinks=sinks,
        **quantised(k_cache, k_scale_tensor, v_scale_tensor),
    )


decode = kernel("paged_attention", **WINDOWED)(functools.partial(attend_paged, **PLAIN))
fp8_decode = kernel("paged_attention", **WINDOWED | FP8)(
    functools.partial(attend_paged, softcap=None)
)


@kernel("paged_attention", **MODELS | {"heads": [(64, 8)], "head_sizes": [64]}, windows=[20, 128])
def window_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    window: int | None,
) -> Tensor:
    """As the backend calls it for gpt-oss: with the model's `sliding_window` as it is."""
    return paged(q, k_cache, v_cache, seq_lens, block_table, window_size=window)


@kernel(
    "paged_attention", **MODELS | FP8 | {"cache_dtypes": ["auto", *POLICIES]}, query_lens=[4],
    supports=lambda causal: not causal,
)
def block_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    causal: bool, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
) -> Tensor:
    """A step of a diffusion model such as SDAR, whose block of tokens see each other."""
    scales = quantised(k_cache, k_scale_tensor, v_scale_tensor)
    return paged(q, k_cache, v_cache, seq_lens, block_table, **scales)


@kernel(
    "mla_attention",
    **MODELS | {"heads": [(16, 1), (128, 1)], "head_sizes": [576], "page_sizes": [32]},
)
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float
) -> Tensor:
    keys = kv_cache[:, :, None]
    return paged(q, keys, keys[..., :512], seq_lens, block_table, softmax_scale=scale)


def attend_flattened(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    query_start: Tensor, max_query_len: int, scale: float, causal: bool, window: int | None,
    softcap: float | None, sinks: Tensor | None, k_scale_tensor: Tensor | None,
    v_scale_tensor: Tensor | None,
) -> Tensor:
    """A prefill copies the batch's pages into one tensor, with a spare page at its end."""
    key_start = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0))
    rows = (-(-int(key_start[-1]) // PAGE) + 1) * PAGE
    k, v = flatten(
        k_cache, v_cache, seq_lens, block_table, key_start[:-1], rows, q.dtype,
        **quantised(k_cache, k_scale_tensor, v_scale_tensor),
    )
    return flash(
        q, k, v, query_start, key_start, max_query_len, softmax_scale=scale, causal=causal,
        window_size=earlier_keys(window), softcap=softcap, sinks=sinks,
    )


prefill = kernel("paged_attention", **WINDOWED)(functools.partial(attend_flattened, **PLAIN))
fp8_prefill = kernel("paged_attention", **MODELS | FP8)(
    functools.partial(attend_flattened, causal=True, window=None, softcap=None, sinks=None)
)


@kernel(
    "paged_attention", heads=[(16, 16)], head_sizes=[64, 72, 80], assumes=["no_empty_sequences"]
)
def vision_attention(
    q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor, max_query_len: int,
    causal: bool,
) -> Tensor:
    """Attention without a cache, as in the image encoders."""
    return flash(q, k, v, query_start, key_start, max_query_len, causal=causal, kv_layout="shd")
