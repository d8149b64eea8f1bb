"""vLLM's TPU plugin: ragged paged attention v3, the cache update, and its page arithmetic."""

import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
from jax import Array
from jax import numpy as jnp

from oracle.declare import kernel
from oracle.runtimes import pallas_repair, releases

RAGGED = "tpu_inference.kernels.ragged_paged_attention"
V3, UPDATE = f"{RAGGED}.v3.kernel", f"{RAGGED}.v2.ragged_kv_cache_update"
BACKEND = "tpu_inference.layers.vllm.backends.flash_attn"
GENERATION = 6  # of the TPU that the interpreter stands in for

UNUSED = {"__getattr__": mock.Mock().__getattr__}
COMMON = ("attention_backend", "attention_interface", "attention_metadata", "quantization")
STUBS: releases.Stubs = {
    **dict.fromkeys([f"tpu_inference.layers.common.{name}" for name in COMMON], UNUSED),
    **dict.fromkeys(["torchax.interop", "torchax.ops.mappings", "tpu_inference.logger"], UNUSED),
    **dict.fromkeys(["vllm.config", "vllm.v1.kv_cache_interface"], UNUSED),
    "tpu_inference.models.vllm.vllm_model_wrapper_context": UNUSED,
    "tpu_inference.utils": {
        "TPU_HEAD_SIZE_ALIGNMENT": 128,
        "get_dtype_packing": lambda dtype: 32 // jax.dtypes.itemsize_bits(dtype),
    },
    "vllm.utils.math_utils": {
        "cdiv": lambda a, b: -(-a // b),
        "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
    },
    "vllm.v1.attention.backend": UNUSED
    | dict.fromkeys(["AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder"], list),
    "vllm.v1.attention.backends.registry": UNUSED | {"register_backend": lambda _: lambda cls: cls},
}

release = releases.load("tpu-inference", STUBS)
VERSION = release.version
ragged_paged_attention = release.function("ragged_paged_attention", V3)
kv_cache_update = release.entry("kv_cache_update", UPDATE)
page_bytes = release.entry("_get_page_size_bytes", UPDATE)
backend = release.entry("PallasAttentionBackend", BACKEND)

ON_TPU = jax.default_backend() == "tpu"
if not ON_TPU:
    vars(sys.modules[V3])["get_tpu_version"] = lambda: GENERATION

TPU: dict[str, Any] = {
    "framework": "jax",
    "device": "tpu" if ON_TPU else "cpu",
    "page_sizes": [16, 32, 64, 128],
}
# Its `dynamic_validate_inputs` demands 0 < queries <= keys. In the first block of a window, the
# keys left of it weigh 0, and 0 x NaN is NaN.
ATTENTION = TPU | {
    "layout": "tpu_packed",
    "cache_dtypes": ["auto", "float8_e4m3fn", "float8_e5m2"],
    "head_sizes": [64, 80, 128, 256],
    "heads": [(1, 1), (2, 1), (2, 2), (4, 2), (3, 3), (5, 1), (7, 1), (8, 2), (16, 4)],
    "assumes": ["no_empty_sequences", "finite_outside_window"],
}


def stored(x: Array, scale: float, cache: Array) -> Array:
    """The kernel takes new keys and values that are already quantised."""
    return (x.astype(jnp.float32) / scale).astype(cache.dtype)


def attend(
    q: Array,
    key: Array,
    value: Array,
    kv_cache: Array,
    block_table: Array,
    seq_lens: Array,
    query_start: Array,
    num_decodes: int,
    num_seqs: int,
    page_size: int,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
) -> tuple[Array, Array]:
    """`ragged_paged_attention`, in blocks so small that short sequences span several."""
    pallas_repair.apply()
    blocks = 16, 2 * page_size, 8, page_size
    return ragged_paged_attention(
        *(q, stored(key, k_scale, kv_cache), stored(value, v_scale, kv_cache), kv_cache, seq_lens),
        *(block_table.reshape(-1), query_start, jnp.array([num_decodes, num_decodes, num_seqs])),
        use_causal_mask=causal,
        sm_scale=scale,
        sliding_window=window,
        soft_cap=softcap,
        **({"k_scale": k_scale, "v_scale": v_scale} if kv_cache.dtype.itemsize == 1 else {}),
        d_block_sizes=(1, 2 * page_size, 1, page_size),
        m_block_sizes=blocks,
        vmem_limit_bytes=2**26,
    )


ragged_attention = kernel("write_attention", **ATTENTION, dtypes=["float32"])(attend)

# By its documentation, `out_dtype` is also that of the accumulators.
bfloat16_attention = kernel(
    "write_attention", **ATTENTION, dtypes=["bfloat16"], numerics={"sums": "bfloat16"}
)(attend)


# It asserts that a head is whole vectors of 128 lanes.
@kernel("cache_write", **TPU, layout="tpu", dtypes=["bfloat16", "float32"], head_sizes=[128, 256])
def cache_update(
    key: Array,
    value: Array,
    kv_cache: Array,
    slices: Array,
    num_slices_tensor: Array,
    page_size: int,
) -> Array:
    """`kv_cache_update`, which reads the slices in whole blocks."""
    rows = jnp.stack([key, value], 2).reshape(len(key), *kv_cache.shape[2:])
    slices = jnp.pad(slices, ((0, 0), (0, -slices.shape[1] % 4)), "edge")
    slots = kv_cache.reshape(-1, *kv_cache.shape[2:])
    return kv_cache_update(
        rows, slices, slots, num_slices_tensor, page_size=page_size, num_slices_per_block=4
    ).reshape(kv_cache.shape)


def config(max_model_len: int, max_seqs: int = 1) -> SimpleNamespace:
    return SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=max_model_len),
        scheduler_config=SimpleNamespace(max_num_seqs=max_seqs),
    )


@kernel("tpu_page_size", device="cpu")
def get_page_size(max_model_len: int) -> int:
    return backend().get_page_size(config(max_model_len))


@kernel("tpu_min_page_size", device="cpu")
def get_min_page_size(max_model_len: int, max_seqs: int) -> int:
    return backend().get_min_page_size(config(max_model_len, max_seqs))


@kernel("tpu_max_seqs", device="cpu")
def get_max_num_seqs(max_model_len: int, page_size: int) -> int:
    return backend().get_max_num_seqs(max_model_len, page_size)


@kernel("tpu_page_bytes", device="cpu", supports=lambda bits: bits >= 4)
def get_page_size_bytes(page_size: int, kv_heads: int, head_size: int, bits: int) -> int:
    return page_bytes(page_size, 2 * kv_heads, head_size, jnp.dtype(f"uint{bits}"))
