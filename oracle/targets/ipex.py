"""Intel Extension for PyTorch on the CPU, called as TGI calls it.

It is built for torch 2.8: `ci/ipex-env.sh` makes an environment for `--python`.
"""

from typing import Any

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes import releases

release = releases.load("ipex")
VERSION = release.version
MODULES = "intel_extension_for_pytorch.llm.modules"
PagedAttention = release.function("PagedAttention", MODULES)
RotaryEmbedding = release.function("RotaryEmbedding", MODULES)
RMSNorm = release.function("RMSNorm", MODULES)

CONTRACT: dict[str, Any] = {
    "device": "cpu",
    "layout": "hnd",
    "dtypes": ["bfloat16", "float16", "float32"],
    "cache_dtypes": ["auto", "float8_e5m2"],
}


def cache_kind(cache: Tensor) -> str:
    return "fp8" if cache.dtype == torch.float8_e5m2 else "auto"


@kernel("cache_write", **CONTRACT)
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    PagedAttention.reshape_and_cache(
        key, value, k_cache, v_cache, slots, cache_kind(k_cache), k_scale, v_scale
    )


@kernel("paged_attention", **CONTRACT)
def single_query_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    kv_head_mapping: Tensor,
    page_size: int,
    max_seq_len: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    k_scale: float,
    v_scale: float,
) -> None:
    """`single_query_cached_kv_attention`."""
    PagedAttention.single_query_cached_kv_attention(
        *(out, q, k_cache, v_cache, kv_head_mapping, scale, block_table, seq_lens, page_size),
        *(max_seq_len, alibi_slopes, window or -1, k_scale, v_scale, softcap or -1.0),
    )


@kernel("paged_attention", **CONTRACT)
def varlen_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    out: Tensor,
    max_query_len: int,
    max_seq_len: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    k_scale: float,
    v_scale: float,
) -> None:
    """`flash_attn_varlen_func`, TGI's prefill."""
    key_start = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0)).int()
    sides = (-1, -1) if window is None else (window - 1, 0)
    PagedAttention.flash_attn_varlen_func(
        *(out, q, k_cache, v_cache, query_start, key_start, max_query_len, max_seq_len, scale),
        *(True, block_table, alibi_slopes, *sides, cache_kind(k_cache), k_scale, v_scale),
        softcap or -1.0,
    )


@kernel("rms_norm", device="cpu", dtypes=CONTRACT["dtypes"])
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return RMSNorm.apply_function(x, weight, eps)


# It asserts that the sines are for a whole head.
@kernel(
    "rope",
    device="cpu",
    dtypes=CONTRACT["dtypes"],
    supports=lambda head_size, rotary_size: head_size == rotary_size,
)
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    cos, sin = cos_sin[positions].chunk(2, 1)
    RotaryEmbedding.apply_function(q, k, sin, cos, q.shape[2], not interleaved)
