"""`oracle pages`: the cost and the limits of a model's KV cache."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from oracle.models.cache import Flags, cache_sizes
from oracle.models.hub import config_of
from oracle.models.read import read_model

if TYPE_CHECKING:
    from oracle.tools.pages.layouts import Cache
    from oracle.tools.pages.plan import Plan, StatePlan


def _count(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(min=1, metavar="N", help=meaning)


def pages(
    config: Annotated[
        str | None, typer.Argument(help="A config.json, its folder, or a name on the hub.")
    ] = None,
    layers: Annotated[int | None, _count("Layers that keep a cache.")] = None,
    kv_heads: Annotated[int | None, _count("KV heads of the whole model.")] = None,
    head_size: Annotated[int | None, _count("Lanes in a head.")] = None,
    latent_size: Annotated[int | None, _count("Lanes in the one cached row of MLA.")] = None,
    max_len: Annotated[int | None, _count("Tokens in the longest sequence.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The cache's dtype, e.g. bf16 or fp8.")] = None,
    scales: Annotated[str | None, typer.Option(help="A scale by tensor, head or token.")] = None,
    state_dtype: Annotated[str, typer.Option(help="The dtype of recurrent state.")] = "float32",
    backend: Annotated[str, typer.Option(help="gpu, tpu or openvino.")] = "gpu",
    page_size: Annotated[int | None, _count("Tokens in a page. Default: vLLM's choice.")] = None,
    tensor_parallel: Annotated[int, _count("Devices that share the heads.")] = 1,
    max_seqs: Annotated[int, _count("Rows in the block table.")] = 256,
    memory: Annotated[str | None, typer.Option(help="Cache memory a device, e.g. 40GiB.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Work out a KV cache: bytes a page and a token, what fits, and where offsets overflow."""
    from oracle.tools.pages.plan import Plan, parse_bytes, plan_pages

    flags = Flags(layers, kv_heads, head_size, latent_size, max_len, dtype)
    plan = plan_pages(
        cache_sizes(read_model(config_of(config), config) if config else None, flags),
        backend=backend,
        page_size=page_size,
        tensor_parallel=tensor_parallel,
        max_seqs=max_seqs,
        memory_bytes=None if memory is None else parse_bytes(memory),
        scales=scales,
        state_dtype=state_dtype,
    )
    if as_json:
        typer.echo(json.dumps({"format": 1, **dataclasses.asdict(plan)}, indent=2))
        return
    rows = [*_cost_rows(plan), *_limit_rows(plan)] if isinstance(plan, Plan) else _state_rows(plan)
    for label, text in (*rows, *(("Note", note) for note in plan.notes)):
        typer.echo(f"{label:<16}  {text}")


def _cost_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    cache = plan.cache
    for index, kind in enumerate(plan.kinds):
        yield "" if index else "Cache", _shape(kind.cache)
    for rows in plan.further_rows:
        each = "token" if rows.tokens == 1 else f"{rows.tokens} tokens"
        size = f"{rows.lanes} lanes in {_bytes(rows.row_bytes)} for every {each}"
        yield rows.name.capitalize(), f"{_counted(rows.layers, 'layer')}, {size}"
    yield from _states(plan)
    yield "Page size", _counted(cache.page_size, "token")
    sizes = " or ".join(dict.fromkeys(_bytes(kind.layer_page_bytes) for kind in plan.kinds))
    yield "A page", f"{_bytes(plan.page_bytes)}; {sizes} in each layer"
    beside = [("scales", plan.scale_bytes), *((x.name, x.page_bytes) for x in plan.further_rows)]
    for name in dict.fromkeys(name for name, size in beside if size):
        total = sum(size for other, size in beside if other == name)
        yield "", f"{_bytes(total)} of the whole is for the {name}"
    yield "A token", _bytes(plan.token_bytes)
    tokens, pages = _counted(cache.max_len, "token"), _counted(plan.seq_pages, "page")
    state = f", and {_bytes(plan.state_bytes)} of state" * bool(plan.states)
    yield "A full sequence", f"{_bytes(plan.seq_bytes)}: {tokens} in {pages}{state}"
    yield "Padding waste", f"{plan.layout_waste:.1%} of every page, by its layout"
    yield "", f"{plan.last_page_waste:.1%} of a full sequence, in its last page"


def _states(plan: Plan | StatePlan) -> Iterator[tuple[str, str]]:
    for index, state in enumerate(plan.states):
        parts = {"recurrent": state.recurrent_bytes, "of convolution": state.conv_bytes}
        sizes = " and ".join(f"{_bytes(size)} {name}" for name, size in parts.items() if size)
        layers = f"{_counted(state.layers, 'layer')} ({state.name})"
        yield "" if index else "State", f"{layers}, each {sizes} for a sequence"


def _state_rows(plan: StatePlan) -> list[tuple[str, str]]:
    rows = [*_states(plan), ("A sequence", f"{_bytes(plan.state_bytes)}, at any length")]
    if plan.memory_bytes is not None:
        rows.append((f"In {_bytes(plan.memory_bytes)}", _counted(plan.seqs or 0, "sequence")))
    return rows


def _shape(cache: Cache) -> str:
    heads = "one latent row" if cache.latent else _counted(cache.kv_heads, "KV head")
    values = "" if cache.value_size in (0, cache.head_size) else f" (V of {cache.value_size})"
    layers = _counted(cache.layers, "layer")
    return f"{layers}, {heads} of {cache.head_size}{values}, {cache.dtype}, {cache.backend}"


def _limit_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    if budget := plan.budget:
        fits = {"page": budget.pages, "token": budget.tokens, "full sequence": budget.seqs}
        counts = ", ".join(_counted(count, unit) for unit, count in fits.items())
        yield f"In {_bytes(budget.memory_bytes)}", counts
    table = plan.tpu_table
    rows, room = _counted(table.seqs, "sequence"), _counted(table.max_seqs, "sequence")
    verdict = "fits" if table.fits else "does not fit"
    yield (
        "TPU block table",
        f"{verdict}: {table.entries:,} of {table.capacity:,} entries for {rows}",
    )
    remedy = f"; {rows} would fit from a page size of {table.min_page_size:,}"
    yield "", f"room for {room}{remedy if table.min_page_size and not table.fits else ''}"
    for index, overflow in enumerate(plan.int32_overflow):
        text = f"from page {overflow.first_page:,} in {overflow.offset}"
        yield "" if index else "int32 overflow", text + (" (reached)" if overflow.reached else "")


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.5g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
