"""The page arithmetic of a deployment: what its KV cache costs, and which limits it meets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

import torch

from oracle import reference
from oracle.declare import UsageError
from oracle.models.cache import Sizes
from oracle.reference.page_maths import TPU_LANES, ceil_div, round_up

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


@dataclass(frozen=True)
class Kind:
    """Layers whose caches have one shape, and a page in one of them."""

    cache: Cache
    layer_page_bytes: int


@dataclass(frozen=True)
class Budget:
    """What fits some memory. Sequences are of the maximum length, and share no page."""

    memory_bytes: int
    pages: int
    tokens: int
    seqs: int


@dataclass(frozen=True)
class TpuTable:
    """The block table of `seqs` sequences against a TPU's scalar memory."""

    seqs: int
    entries: int
    capacity: int
    fits: bool
    max_seqs: int
    min_page_size: int | None


@dataclass(frozen=True)
class Overflow:
    """The first page with an offset of 2^31 or more, and whether the budget holds that page."""

    offset: str
    first_page: int
    reached: bool | None


@dataclass(frozen=True)
class Plan:
    """Bytes are of K and V together, and of all layers unless the name says otherwise.

    Where layers differ, what is said of one layer is of the one with the largest page.
    """

    cache: Cache
    layer_page_bytes: int
    page_bytes: int
    token_bytes: int
    seq_pages: int
    seq_bytes: int
    layout_waste: float
    last_page_waste: float
    budget: Budget | None
    tpu_table: TpuTable
    int32_overflow: list[Overflow]
    notes: tuple[str, ...]
    kinds: list[Kind]


def plan_pages(
    sizes: Sizes,
    *,
    backend: str = "gpu",
    page_size: int | None = None,
    tensor_parallel: int = 1,
    max_seqs: int = 256,
    memory_bytes: int | None = None,
) -> Plan:
    """Everything that `oracle pages` prints."""
    caches = list(_caches(sizes, backend, page_size, tensor_parallel))
    kinds = [Kind(each, _layer_page_bytes(each)) for each in caches]
    largest = max(kinds, key=lambda each: each.layer_page_bytes)
    cache = replace(largest.cache, layers=sum(each.layers for each in caches))
    layer_page_bytes = largest.layer_page_bytes
    page_bytes = sum(each.cache.layers * each.layer_page_bytes for each in kinds)
    logical_bytes = sum(each.layers * _logical_bytes(each) for each in caches)
    seq_pages = ceil_div(cache.max_len, cache.page_size)
    budget = None
    if memory_bytes is not None:
        pages = memory_bytes // page_bytes
        budget = Budget(memory_bytes, pages, pages * cache.page_size, pages // seq_pages)
    return Plan(
        cache=cache,
        layer_page_bytes=layer_page_bytes,
        page_bytes=page_bytes,
        token_bytes=ceil_div(page_bytes, cache.page_size),
        seq_pages=seq_pages,
        seq_bytes=seq_pages * page_bytes,
        layout_waste=1 - logical_bytes / page_bytes,
        last_page_waste=1 - cache.max_len / (seq_pages * cache.page_size),
        budget=budget,
        tpu_table=_tpu_table(cache, max_seqs),
        int32_overflow=[
            Overflow(offset, 2**31 // stride, budget.pages > 2**31 // stride if budget else None)
            for offset, stride in _page_strides(cache, layer_page_bytes).items()
        ],
        notes=sizes.notes,
        kinds=kinds,
    )


def parse_bytes(text: str) -> int:
    """Bytes from text such as "40GiB" (powers of 1024), "1.5 GB" (of 1000) or "4096"."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if not match:
        raise UsageError(f"--memory must be like 40GiB, 1.5GB or a count of bytes; got {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _caches(
    sizes: Sizes, backend: str, page_size: int | None, tensor_parallel: int
) -> Iterator[Cache]:
    if backend not in BACKENDS:
        raise UsageError(f"--backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    usual_page_size = {"gpu": 16, "tpu": reference.tpu_page_size(sizes.max_len), "openvino": 32}
    for shape, layers in sizes.layers.items():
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


def _dtype_name(text: str) -> str:
    for names in DTYPES:
        if text.strip().lower().removeprefix("torch.") in names:
            return names[0]
    known = ", ".join(names[0] for names in DTYPES)
    raise UsageError(f"the cache's dtype {text!r} is not known. Give --dtype, one of {known}")


def _logical_bytes(cache: Cache) -> int:
    """The bytes that one layer's page has to hold."""
    bits = reference.dtype_bits(getattr(torch, cache.dtype))
    head = ceil_div(cache.head_size * bits, 8) + ceil_div(cache.value_size * bits, 8)
    return cache.page_size * cache.kv_heads * head


def _layer_page_bytes(cache: Cache) -> int:
    """The bytes that the backend spends on one layer's page."""
    dtype, sizes = getattr(torch, cache.dtype), (cache.page_size, cache.kv_heads, cache.head_size)
    bits = reference.dtype_bits(dtype)
    if cache.backend == "tpu":
        return reference.tpu_page_bytes(*sizes, bits)
    if cache.backend == "gpu":
        return _logical_bytes(cache)
    if bits < 16 and dtype != torch.uint8:
        raise UsageError(f"--backend openvino quantises only to --dtype uint8; got {cache.dtype}")
    return reference.openvino_page_bytes(*sizes, dtype)


def _page_strides(cache: Cache, layer_page_bytes: int) -> dict[str, int]:
    """How far apart the pages of one layer lie, in each unit that a kernel may count offsets in."""
    lanes = round_up(cache.head_size, TPU_LANES) if cache.backend == "tpu" else cache.head_size
    if (cache.backend, cache.dtype) == ("openvino", "uint8"):
        lanes = layer_page_bytes // (2 * cache.page_size * cache.kv_heads)
    k_elements = cache.page_size * cache.kv_heads * lanes
    if cache.latent:
        return {"elements": k_elements, "bytes": layer_page_bytes}
    both, wider = cache.head_size + cache.value_size, max(cache.head_size, cache.value_size)
    together = {
        "elements, K and V together": k_elements * both // cache.head_size,
        "bytes, K and V together": layer_page_bytes,
    }
    if cache.backend == "tpu":
        return together
    return {
        "elements, K or V alone": k_elements * wider // cache.head_size,
        "bytes, K or V alone": layer_page_bytes * wider // both,
    } | together


def _tpu_table(cache: Cache, seqs: int) -> TpuTable:
    entries, capacity = seqs * ceil_div(cache.max_len, cache.page_size), reference.TPU_TABLE_ENTRIES
    return TpuTable(
        seqs=seqs,
        entries=entries,
        capacity=capacity,
        fits=entries <= capacity,
        max_seqs=reference.tpu_max_seqs(cache.max_len, cache.page_size),
        min_page_size=reference.tpu_min_page_size(cache.max_len, seqs)
        if seqs <= capacity
        else None,
    )
