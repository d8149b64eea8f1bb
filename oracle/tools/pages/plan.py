"""The page arithmetic of a deployment: what its KV cache costs, and which limits it meets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from oracle import reference
from oracle.declare import DTYPES as FLOATS
from oracle.declare import UsageError, choose, dtype_name
from oracle.models.cache import Sizes
from oracle.reference.page_maths import ceil_div
from oracle.tools.pages import beside, layouts
from oracle.tools.pages.beside import FurtherRows, State
from oracle.tools.pages.layouts import Cache


@dataclass(frozen=True)
class Kind:
    """Layers whose caches have one shape, and a page in one of them."""

    cache: Cache
    layer_page_bytes: int


@dataclass(frozen=True)
class Budget:
    """What fits some memory. Sequences are of the maximum length, and share no page.

    The pages are those that fit beside the states of these sequences, or of one if none fits.
    """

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
    scale_bytes: int  # of a page
    further_rows: list[FurtherRows]
    states: list[State]
    state_bytes: int  # of a sequence


@dataclass(frozen=True)
class StatePlan:
    """For a model without a KV cache. `seqs` fit the memory, if that was given."""

    states: list[State]
    state_bytes: int
    memory_bytes: int | None
    seqs: int | None
    notes: tuple[str, ...]


def plan_pages(
    sizes: Sizes,
    *,
    backend: str = "gpu",
    page_size: int | None = None,
    tensor_parallel: int = 1,
    max_seqs: int = 256,
    memory_bytes: int | None = None,
    scales: str | None = None,
    state_dtype: str = "float32",
) -> Plan | StatePlan:
    """Everything that `oracle pages` prints."""
    caches = [
        layouts.scaled(x, scales)
        for x in layouts.caches(sizes, backend, page_size, tensor_parallel)
    ]
    states = _states(sizes, state_dtype, tensor_parallel)
    if caches:
        return _plan(sizes, caches, states, max_seqs, memory_bytes)
    state_bytes = sum(each.seq_bytes for each in states)
    seqs = None if memory_bytes is None else memory_bytes // state_bytes
    return StatePlan(states, state_bytes, memory_bytes, seqs, sizes.notes)


def _plan(
    sizes: Sizes, caches: list[Cache], states: list[State], max_seqs: int, memory: int | None
) -> Plan:
    kinds = [Kind(each, layouts.layer_page_bytes(each)) for each in caches]
    largest = max(kinds, key=lambda each: each.layer_page_bytes)
    cache = replace(largest.cache, layers=sum(each.layers for each in caches))
    layer_page_bytes = largest.layer_page_bytes
    kv_bytes = sum(each.cache.layers * each.layer_page_bytes for each in kinds)
    scale_bytes = sum(each.layers * layouts.scale_bytes(each) for each in caches)
    further = list(_further_rows(sizes, cache))
    page_bytes = kv_bytes + scale_bytes + sum(each.page_bytes for each in further)
    logical_bytes = sum(each.layers * layouts.logical_bytes(each) for each in caches)
    seq_pages = ceil_div(cache.max_len, cache.page_size)
    state_bytes = sum(each.seq_bytes for each in states)
    seq_bytes, budget = seq_pages * page_bytes + state_bytes, None
    if memory is not None:
        pages = max(memory - max(memory // seq_bytes, 1) * state_bytes, 0) // page_bytes
        budget = Budget(memory, pages, pages * cache.page_size, memory // seq_bytes)
    return Plan(
        cache=cache,
        layer_page_bytes=layer_page_bytes,
        page_bytes=page_bytes,
        token_bytes=ceil_div(page_bytes, cache.page_size),
        seq_pages=seq_pages,
        seq_bytes=seq_bytes,
        layout_waste=1 - logical_bytes / kv_bytes,
        last_page_waste=1 - cache.max_len / (seq_pages * cache.page_size),
        budget=budget,
        tpu_table=_tpu_table(cache, max_seqs),
        int32_overflow=[
            Overflow(offset, 2**31 // stride, budget.pages > 2**31 // stride if budget else None)
            for offset, stride in layouts.page_strides(cache, layer_page_bytes).items()
        ],
        notes=sizes.notes,
        kinds=kinds,
        scale_bytes=scale_bytes,
        further_rows=further,
        states=states,
        state_bytes=state_bytes,
    )


def parse_bytes(text: str) -> int:
    """Bytes from text such as "40GiB" (powers of 1024), "1.5 GB" (of 1000) or "4096"."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if not match:
        raise UsageError(f"--memory must be like 40GiB, 1.5GB or a count of bytes; got {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _states(sizes: Sizes, dtype: str, devices: int) -> list[State]:
    """A convolution keeps its inputs, which have the model's dtype."""
    name = choose("--state-dtype", dtype_name(dtype.strip()), FLOATS)
    return list(
        beside.states(sizes.recurrences, _itemsize(sizes), layouts.bits(name) // 8, devices)
    )


def _itemsize(sizes: Sizes) -> int:
    """Of the model's activations."""
    return 4 if dtype_name(sizes.model_dtype) == "float32" else 2


def _further_rows(sizes: Sizes, cache: Cache) -> Iterator[FurtherRows]:
    """Every device keeps all of them. Compressed keys are stored as the layer's own rows are."""
    for (rows, quantised), layers in sizes.further.items():
        if quantised:
            row_bytes = beside.indexer_row_bytes(rows.lanes)
        elif rows.of_indexer:
            row_bytes = rows.lanes * _itemsize(sizes)
        else:
            row_bytes = layouts.row_bytes(rows.lanes, cache.dtype)
            row_bytes += beside.scale_bytes(rows.lanes, cache.dtype, cache.scales)
        name = "indexer" if rows.of_indexer else "compressed keys"
        page_bytes = layers * ceil_div(cache.page_size * row_bytes, rows.tokens)
        yield FurtherRows(name, layers, rows.lanes, rows.tokens, row_bytes, page_bytes)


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
