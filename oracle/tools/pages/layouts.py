"""The bytes of one layer's page, by backend, dtype and kind of scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from oracle import reference
from oracle.declare import UsageError, choose
from oracle.models.cache import Sizes
from oracle.reference.page_maths import TPU_LANES, ceil_div, round_up
from oracle.tools.pages import beside
from oracle.tools.pages.beside import PACKED_ROWS, SCALES

BACKENDS = ("gpu", "tpu", "openvino")
DTYPES = (  # torch's name, then other spellings
    ("float32", "fp32", "f32", "float"),
    ("bfloat16", "bf16"),
    ("float16", "fp16", "f16", "half"),
    ("float8_e4m3fn", "fp8", "fp8_e4m3"),
    ("float8_e5m2", "fp8_e5m2"),
    ("int8",),
    ("uint8", "u8"),
    ("int4",),
    ("nvfp4", "fp4"),
    *((name,) for name in PACKED_ROWS),
)


@dataclass(frozen=True)
class Cache:
    """One device's cache for layers of one shape. A latent row is one head, for K and for V."""

    backend: str
    layers: int
    kv_heads: int
    head_size: int
    latent: bool
    dtype: str
    page_size: int
    max_len: int
    value_size: int  # 0 with a latent row
    scales: str = "tensor"


def caches(
    sizes: Sizes, backend: str, page_size: int | None, tensor_parallel: int
) -> Iterator[Cache]:
    if backend not in BACKENDS:
        raise UsageError(f"--backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    for shape, layers in sizes.layers.items():
        usual_page_size = {"gpu": 16, "tpu": reference.tpu_page_size(sizes.max_len), "openvino": 32}
        if shape.value_size != shape.head_size and backend != "gpu":
            kind = "V heads of another size than K's" if shape.value_size else "latent attention"
            raise UsageError(
                f"--backend {backend} has no layout for {kind}. Use --backend gpu, "
                "or give --kv-heads and --head-size"
            )
        if shape.kv_heads % tensor_parallel and tensor_parallel % shape.kv_heads:
            raise UsageError(
                f"--tensor-parallel must divide the {shape.kv_heads} KV heads, or be a multiple of"
                f" them; got {tensor_parallel}"
            )
        yield Cache(
            backend=backend,
            layers=layers,
            kv_heads=ceil_div(shape.kv_heads, tensor_parallel),
            head_size=shape.head_size,
            latent=not shape.value_size,
            dtype=_dtype_name(sizes.dtype or "bfloat16"),
            page_size=page_size or usual_page_size[backend],
            max_len=sizes.max_len,
            value_size=shape.value_size,
        )


def scaled(cache: Cache, scales: str | None) -> Cache:
    """The cache with its kind of scale, once that is known to go with its dtype and shape."""
    dtype, on_gpu = cache.dtype, cache.backend == "gpu"
    built_in = dtype == "nvfp4" or dtype in PACKED_ROWS
    if built_in and not on_gpu:
        raise UsageError(f"--dtype {dtype} has a layout only under --backend gpu")
    if dtype in PACKED_ROWS and not (cache.latent and cache.head_size == PACKED_ROWS[dtype]):
        raise UsageError(f"--dtype {dtype} holds only a latent row of {PACKED_ROWS[dtype]} lanes")
    if scales is None:
        return replace(cache, scales="token") if dtype == "int4" and on_gpu else cache
    if built_in or bits(dtype) > 8 or not on_gpu:
        raise UsageError("--scales goes with --backend gpu and a --dtype of fp8, int8 or int4")
    return replace(cache, scales=choose("--scales", scales.strip().lower(), SCALES))


def _dtype_name(text: str) -> str:
    for names in DTYPES:
        if text.strip().lower().removeprefix("torch.") in names:
            return names[0]
    known = ", ".join(names[0] for names in DTYPES)
    raise UsageError(f"the cache's dtype {text!r} is not known. Give --dtype, one of {known}")


def bits(dtype: str) -> int:
    return 4 if dtype == "nvfp4" else reference.dtype_bits(getattr(torch, dtype))


def row_bytes(lanes: int, dtype: str) -> int:
    if dtype in PACKED_ROWS:
        return int(dtype.removeprefix("ds_")) if lanes else 0
    return ceil_div(lanes * bits(dtype), 8)


def logical_bytes(cache: Cache) -> int:
    """The bytes that one layer's page has to hold."""
    head = sum(row_bytes(lanes, cache.dtype) for lanes in (cache.head_size, cache.value_size))
    return cache.page_size * cache.kv_heads * head


def scale_bytes(cache: Cache) -> int:
    """Of the scales that lie beside one layer's page."""
    sizes = cache.head_size, cache.value_size
    head = sum(beside.scale_bytes(lanes, cache.dtype, cache.scales) for lanes in sizes)
    return cache.page_size * cache.kv_heads * head


def layer_page_bytes(cache: Cache) -> int:
    """The bytes that the backend spends on one layer's page."""
    if cache.backend == "gpu":
        return logical_bytes(cache)
    dtype, sizes = getattr(torch, cache.dtype), (cache.page_size, cache.kv_heads, cache.head_size)
    bits = reference.dtype_bits(dtype)
    if cache.backend == "tpu":
        return reference.tpu_page_bytes(*sizes, bits)
    if bits < 16 and dtype != torch.uint8:
        raise UsageError(f"--backend openvino quantises only to --dtype uint8; got {cache.dtype}")
    return reference.openvino_page_bytes(*sizes, dtype)


def page_strides(cache: Cache, page_bytes: int) -> dict[str, int]:
    """How far apart the pages of one layer lie, in each unit that a kernel may count offsets in."""
    lanes = round_up(cache.head_size, TPU_LANES) if cache.backend == "tpu" else cache.head_size
    if (cache.backend, cache.dtype) == ("openvino", "uint8"):
        lanes = page_bytes // (2 * cache.page_size * cache.kv_heads)
    k_elements = cache.page_size * cache.kv_heads * lanes
    if cache.dtype in PACKED_ROWS:
        return {"bytes": page_bytes}
    if cache.latent:
        return {"elements": k_elements, "bytes": page_bytes}
    both, wider = cache.head_size + cache.value_size, max(cache.head_size, cache.value_size)
    together = {
        "elements, K and V together": k_elements * both // cache.head_size,
        "bytes, K and V together": page_bytes,
    }
    if cache.backend == "tpu":
        return together
    return {
        "elements, K or V alone": k_elements * wider // cache.head_size,
        "bytes, K or V alone": page_bytes * wider // both,
    } | together
