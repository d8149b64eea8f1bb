"""The page arithmetic of a deployment: what its KV cache costs, and which limits it meets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal

import torch

from oracle import reference
from oracle.declare import UsageError
from oracle.reference.page_maths import TPU_LANES, ceil_div, round_up
from oracle.tools.model_config import Model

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
    """One device's cache. With latent attention it has one head, which serves as K and as V."""

    backend: str
    layers: int
    kv_heads: int
    head_size: int
    latent: bool
    dtype: str
    page_size: int
    max_len: int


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
    """Bytes are of K and V together, and of all layers unless the name says otherwise."""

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


def plan_pages(
    model: Model,
    *,
    backend: str = "gpu",
    page_size: int | None = None,
    tensor_parallel: int = 1,
    max_seqs: int = 256,
    memory_bytes: int | None = None,
) -> Plan:
    """Everything that `oracle pages` prints."""
    cache = _cache(model, backend, page_size, tensor_parallel)
    logical_bytes, layer_page_bytes = _layer_page_bytes(cache)
    page_bytes = cache.layers * layer_page_bytes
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
        layout_waste=1 - logical_bytes / layer_page_bytes,
        last_page_waste=1 - cache.max_len / (seq_pages * cache.page_size),
        budget=budget,
        tpu_table=_tpu_table(cache, max_seqs),
        int32_overflow=[
            Overflow(offset, 2**31 // stride, budget.pages > 2**31 // stride if budget else None)
            for offset, stride in _page_strides(cache, layer_page_bytes).items()
        ],
        notes=model.notes,
    )


def parse_bytes(text: str) -> int:
    """Bytes from text such as "40GiB" (powers of 1024), "1.5 GB" (of 1000) or "4096"."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if not match:
        raise UsageError(f"--memory must be like 40GiB, 1.5GB or a count of bytes; got {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _cache(model: Model, backend: str, page_size: int | None, tensor_parallel: int) -> Cache:
    if backend not in BACKENDS:
        raise UsageError(f"--backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if model.latent_size and backend != "gpu":
        raise UsageError(
            f"--backend {backend} has no layout for latent attention. Use --backend gpu, "
            "or give --kv-heads and --head-size"
        )
    layers, max_len = model.layers, model.max_len
    heads, head = (1, model.latent_size) if model.latent_size else (model.kv_heads, model.head_size)
    if not (layers and heads and head and max_len):
        sizes = {"--layers": layers, "--kv-heads": heads, "--head-size": head, "--max-len": max_len}
        missing = ", ".join(flag for flag, size in sizes.items() if not size)
        raise UsageError(
            f"the model's sizes are incomplete. Give {missing}, or a config that has them"
        )
    if heads % tensor_parallel and tensor_parallel % heads:
        raise UsageError(
            f"--tensor-parallel must divide the {heads} KV heads, or be a multiple of them; "
            f"got {tensor_parallel}"
        )
    usual_page_size = {"gpu": 16, "tpu": reference.tpu_page_size(max_len), "openvino": 32}
    return Cache(
        backend=backend,
        layers=layers,
        kv_heads=ceil_div(heads, tensor_parallel),
        head_size=head,
        latent=bool(model.latent_size),
        dtype=_dtype_name(model.dtype or "bfloat16"),
        page_size=page_size or usual_page_size[backend],
        max_len=max_len,
    )


def _dtype_name(text: str) -> str:
    for names in DTYPES:
        if text.strip().lower().removeprefix("torch.") in names:
            return names[0]
    known = ", ".join(names[0] for names in DTYPES)
    raise UsageError(f"the cache's dtype {text!r} is not known. Give --dtype, one of {known}")


def _layer_page_bytes(cache: Cache) -> tuple[int, int]:
    """The bytes that one layer's page has to hold, and those that the backend spends on it."""
    dtype, sizes = getattr(torch, cache.dtype), (cache.page_size, cache.kv_heads, cache.head_size)
    bits = reference.dtype_bits(dtype)
    heads = cache.kv_heads if cache.latent else 2 * cache.kv_heads
    logical = cache.page_size * heads * ceil_div(cache.head_size * bits, 8)
    if cache.backend == "tpu":
        return logical, reference.tpu_page_bytes(*sizes, bits)
    if cache.backend == "gpu":
        return logical, logical
    if bits < 16 and dtype != torch.uint8:
        raise UsageError(f"--backend openvino quantises only to --dtype uint8; got {cache.dtype}")
    return logical, reference.openvino_page_bytes(*sizes, dtype)


def _page_strides(cache: Cache, layer_page_bytes: int) -> dict[str, int]:
    """How far apart the pages of one layer lie, in each unit that a kernel may count offsets in."""
    lanes = round_up(cache.head_size, TPU_LANES) if cache.backend == "tpu" else cache.head_size
    if (cache.backend, cache.dtype) == ("openvino", "uint8"):
        lanes = layer_page_bytes // (2 * cache.page_size * cache.kv_heads)
    k_elements = cache.page_size * cache.kv_heads * lanes
    if cache.latent:
        return {"elements": k_elements, "bytes": layer_page_bytes}
    together = {
        "elements, K and V together": 2 * k_elements,
        "bytes, K and V together": layer_page_bytes,
    }
    if cache.backend == "tpu":
        return together
    return {
        "elements, K or V alone": k_elements,
        "bytes, K or V alone": layer_page_bytes // 2,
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
