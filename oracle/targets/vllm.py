"""vLLM's Triton kernels, called as its `TRITON_ATTN` backend calls them.

The contract declared here is that backend's, in `vllm/v1/attention/backends/triton_attn.py`.
"""

import contextlib
import enum
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes import releases

FP8 = torch.float8_e4m3fn  # the backend views every 8-bit float cache as this
HOPPER = (9, 0)  # the device that the interpreter stands in for
QuantMode = enum.IntEnum(
    "QuantMode",
    "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD",
    start=0,
)


class Platform:
    """What the kernel files ask of `current_platform`, answered for the GPU that is present."""

    def capability(self) -> int:
        major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else HOPPER
        return 10 * major + minor

    def has_device_capability(self, capability: int) -> bool:
        return self.capability() >= capability

    def is_device_capability_family(self, capability: int) -> bool:
        return self.capability() // 10 == capability // 10

    def is_rocm(self) -> bool:
        return torch.version.hip is not None

    def is_xpu(self) -> bool:
        return False

    def fp8_dtype(self) -> torch.dtype:
        return FP8


def is_quantised(cache_dtype: str) -> bool:
    return cache_dtype.startswith("fp8")


STUBS: releases.Stubs = {
    "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
    "vllm.logger": {"init_logger": lambda name: mock.Mock()},
    "vllm.platforms": {"current_platform": Platform()},
    "vllm.triton_utils": {"tl": tl, "triton": triton},
    "vllm.utils.torch_utils": {"is_quantized_kv_cache": is_quantised},
    "vllm.v1.kv_cache_interface": {"KVQuantMode": QuantMode, "is_quantized_kv_cache": is_quantised},
    "vllm.model_executor.layers.quantization.utils.quant_utils": {
        "FP8_DTYPE": FP8,
        "get_fp8_min_max": lambda: (torch.finfo(FP8).min, torch.finfo(FP8).max),
    },
}
OPS = ("vllm.v1.attention.ops", "vllm.attention.ops")  # newest first
ATTENTION = [f"{ops}.triton_unified_attention" for ops in OPS]
WRITE = [f"{ops}.triton_reshape_and_cache_flash" for ops in OPS]
MERGE = [f"{ops}.triton_merge_attn_states" for ops in OPS]

release = releases.load("vllm", STUBS)
VERSION = release.version
unified_attention = release.function("unified_attention", *ATTENTION)
ACCEPTS = inspect.signature(unified_attention).parameters
NON_CAUSAL = release.mentions("USE_CAUSAL", *ATTENTION)
SCALES_Q = not release.mentions("Q scales not supported", *ATTENTION)
PAGE_IS_TILE = not release.mentions("TILE_SIZE", *ATTENTION)
ALIGNS_TABLE = release.mentions("get_block_table_width", "vllm.v1.kv_cache_interface")

# The backend takes pages that are multiples of 16 and heads of 32 or more. Its dots leave
# Triton's precision at the default, which for float32 is tf32.
CONTRACT: dict[str, Any] = {
    "dtypes": ["bfloat16", "float16", "float32"],
    "cache_dtypes": ["auto", FP8],
    "page_sizes": [16, 32, 48, 64, 128, 256],
}
if PAGE_IS_TILE:
    # While a tile was a page, the backend listed its dtypes and heads, and `CacheConfig` its pages.
    CONTRACT |= {
        "dtypes": ["bfloat16", "float16"],
        "head_sizes": [32, 64, 96, 128, 160, 192, 224, 256],
        "page_sizes": [16, 32, 64, 128],
    }


def is_served(head_size: int, causal: bool, window: int | None) -> bool:
    """Without `causal`, vLLM's window also hides later keys: that is another op than ours."""
    return head_size >= 32 and (causal or (NON_CAUSAL and window is None))


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    out: Tensor,
    scratch: Callable[..., Tensor],
    max_seq_len: int,
    max_query_len: int,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    k_scale_tensor: Tensor,
    v_scale_tensor: Tensor,
    q_scale: float,
    q_scale_tensor: Tensor | None,
) -> None:
    """`unified_attention`, which splits the context of a small decode batch."""
    _, page_size, kv_heads, _ = k_cache.shape
    if not SCALES_Q:  # the same logits, from a model whose q_scale is 1
        scale, q_scale_tensor = scale * q_scale, None
    extras: dict[str, Any] = {}
    if "seq_threshold_3D" in ACCEPTS:
        extras |= split_buffers(q, kv_heads, max_query_len, scratch)
    if "kv_quant_mode" in ACCEPTS:
        modes = type(ACCEPTS["kv_quant_mode"].default)
        extras["kv_quant_mode"] = modes["FP8_PER_TENSOR" if k_cache.dtype == FP8 else "NONE"]
    unified_attention(
        q=q,
        k=k_cache,
        v=v_cache,
        out=out,
        cu_seqlens_q=query_start,
        max_seqlen_q=max_query_len,
        seqused_k=seq_lens,
        max_seqlen_k=max_seq_len,
        softmax_scale=scale,
        causal=causal,
        window_size=(-1, -1) if window is None else (window - 1, 0),
        block_table=engine_table(block_table, page_size, max_seq_len),
        softcap=softcap or 0,
        q_descale=q_scale_tensor,
        k_descale=k_scale_tensor.expand(len(seq_lens), kv_heads),
        v_descale=v_scale_tensor.expand(len(seq_lens), kv_heads),
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        **extras,
    )


paged_attention = kernel(
    "paged_attention", **CONTRACT, supports=is_served, numerics={"operands": "tf32"}
)(functools.partial(attend, q_scale=1.0, q_scale_tensor=None))

# With an fp8 cache the backend quantises q too, and the kernel then rounds its weights to fp8.
FP8_CONTRACT = CONTRACT | {"dtypes": ["bfloat16", "float16"], "cache_dtypes": [FP8]}
if PAGE_IS_TILE:  # the launcher demands it: an fp8 dot needs 32 keys
    FP8_CONTRACT["page_sizes"] = [32, 64, 128]
fp8_attention = kernel(
    "paged_attention", **FP8_CONTRACT, supports=is_served, numerics={"weights": FP8}
)(attend)


def split_buffers(
    q: Tensor, kv_heads: int, max_query_len: int, scratch: Callable[..., Tensor]
) -> dict[str, Any]:
    """The workspace: 16 segments, for up to 128 / kv_heads sequences of up to 8 queries each."""
    (tokens, q_heads, head_size), threshold, segments = q.shape, 128 // kv_heads, 16
    if max_query_len > 8 or tokens > threshold * max_query_len:
        return {}
    shape = tokens, q_heads, segments
    shapes = {"output": (*shape, triton.next_power_of_2(head_size)), "max": shape, "expsum": shape}
    buffers = {f"softmax_segm_{name}": size for name, size in shapes.items()}
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": segments,
        **{name: scratch(name, size, torch.float32) for name, size in buffers.items()},
    }


def engine_table(table: Tensor, page_size: int, max_seq_len: int) -> Tensor:
    """The table, widened if it ends before the engine's own could.

    The kernel reads the entries of a whole tile, without a mask. That is in bounds only because
    `get_block_table_width` rounds every table up to a multiple of 128 tokens.
    """
    unit = math.lcm(128, page_size)
    missing = triton.cdiv(max_seq_len, unit) * unit // page_size - table.shape[1]
    return torch.nn.functional.pad(table, (0, missing)) if ALIGNS_TABLE and missing > 0 else table


if any(map(release.has, WRITE)):
    reshape_and_cache = release.function("triton_reshape_and_cache_flash", *WRITE)

    # The backend splits one tensor into K and V, and the kernel takes one set of strides for both.
    @kernel("cache_write", **CONTRACT, assumes=["same_kv_strides"])
    def cache_write(
        key: Tensor,
        value: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale_tensor: Tensor,
        v_scale_tensor: Tensor,
    ) -> None:
        """`triton_reshape_and_cache_flash`."""
        if not (key[:1].is_contiguous() and value[:1].is_contiguous()):
            raise Unsupported("vLLM passes slices of a fused QKV, and takes only a token's stride")
        # The launcher asks CUDA about the tensors' device, even under the interpreter.
        as_hopper = mock.patch.object(torch.cuda, "get_device_capability", lambda device: HOPPER)
        with as_hopper if key.is_cpu else contextlib.nullcontext():
            kind = "fp8" if k_cache.dtype == FP8 else "auto"
            reshape_and_cache(
                key, value, k_cache, v_cache, slots, kind, k_scale_tensor, v_scale_tensor
            )


if any(map(release.has, MERGE)):
    merge_attn_states = release.function("merge_attn_states", *MERGE)

    # The kernel works a token's stride out from a head's, and its LSEs are [heads, tokens].
    @kernel("merge_states", dtypes=CONTRACT["dtypes"], assumes=["dense_inputs"])
    def merge_states(
        out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The Triton `merge_attn_states`."""
        lse_a, lse_b = lse_a.T.contiguous(), lse_b.T.contiguous()
        lse = torch.empty_like(lse_a)
        merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
        return out, lse.T
