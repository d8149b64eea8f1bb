"""Intel Extension for PyTorch on the CPU, called as TGI calls it.

It is built for torch 2.8: `ci/ipex-env.sh` makes an environment for `--python`.
"""

from typing import Any

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes import releases

release = releases.load("ipex")
VERSION = release.version
MODULES = "intel_extension_for_pytorch.llm.modules"
PagedAttention = release.function("PagedAttention", MODULES)
RotaryEmbedding = release.function("RotaryEmbedding", MODULES)
RMSNorm = release.function("RMSNorm", MODULES)

FP8 = torch.float8_e5m2
DTYPES = ["bfloat16", "float16", "float32"]
CACHE: dict[str, Any] = {
    "device": "cpu",
    "layout": "hnd",
    "dtypes": DTYPES,
    "cache_dtypes": ["auto", FP8],
}
# The kernels take K's strides for V too. Keys left of the window weigh 0, and 0 x NaN is NaN.
ASSUMES = ["same_kv_strides", "finite_outside_window"]


def has_kernel(dtype: str, cache_dtype: str) -> bool:
    return dtype != "float16" or cache_dtype == dtype


def writes(dtype: str, cache_dtype: str) -> bool:
    """With AVX-512, float32 is rounded twice into fp8, and may end one code from the nearest."""
    return dtype in ("bfloat16", cache_dtype)


def prefills(dtype: str, cache_dtype: str, window: int | None) -> bool:
    """It takes a window of 1 as none."""
    return has_kernel(dtype, cache_dtype) and window != 1


def decodes(dtype: str, cache_dtype: str, window: int | None, softcap: float | None) -> bool:
    """It raises for the others."""
    return dtype in ("bfloat16", cache_dtype) and not (window and softcap)


def cache_kind(cache: Tensor) -> str:
    return "fp8" if cache.dtype == FP8 else "auto"


def whole(table: Tensor) -> Tensor:
    if not table.is_contiguous():
        raise Unsupported("it takes the table's width for its stride")
    return table


# Every slot is written: -1 is not set aside for padding.
@kernel("cache_write", **CACHE, supports=writes, assumes=["same_kv_strides", "no_padding_slots"])
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    largest = torch.finfo(FP8).max
    if k_cache.dtype == FP8 and any((x.abs() > largest).any() for x in (key, value)):
        raise Unsupported("it casts to fp8 without saturating")
    PagedAttention.reshape_and_cache(
        key, value, k_cache, v_cache, slots, cache_kind(k_cache), k_scale, v_scale
    )


# It cuts a context into partitions of 128 keys, and takes each to begin with a page. It takes
# the head size for the stride of a group's queries.
@kernel(
    "paged_attention",
    **CACHE,
    assumes=[*ASSUMES, "packed_heads"],
    page_sizes=[1, 8, 16, 32, 64, 128],
    supports=decodes,
)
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
        *(out, q, k_cache, v_cache, kv_head_mapping, scale, whole(block_table), seq_lens),
        *(page_size, max_seq_len, alibi_slopes, window or -1, k_scale, v_scale, softcap or -1.0),
    )


@kernel("paged_attention", **CACHE, assumes=ASSUMES, supports=prefills)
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
    k_scale: float,
    v_scale: float,
) -> None:
    """`flash_attn_varlen_func`, TGI's prefill. It raises for ALiBi."""
    if not k_cache[0, 0].is_contiguous():
        raise Unsupported("it takes the head size for the stride of a page's rows")
    key_start = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0)).int()
    sides = (-1, -1) if window is None else (window - 1, 0)
    PagedAttention.flash_attn_varlen_func(
        *(out, q, k_cache, v_cache, query_start, key_start, max_query_len, max_seq_len, scale),
        *(True, whole(block_table), None, *sides, cache_kind(k_cache), k_scale, v_scale),
        softcap or -1.0,
    )


@kernel("rms_norm", device="cpu", dtypes=DTYPES)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return RMSNorm.apply_function(x, weight, eps)


# It asserts that the sines are for a whole head, and cannot tell the shape of no tokens.
@kernel(
    "rope",
    device="cpu",
    dtypes=DTYPES,
    supports=lambda head_size, rotary_size: head_size == rotary_size,
    assumes=["no_empty_sequences"],
)
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    cos, sin = cos_sin[positions].chunk(2, 1)
    RotaryEmbedding.apply_function(q, k, sin, cos, q.shape[2], not interleaved)
