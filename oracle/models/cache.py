"""The shapes of a model's KV cache, from its kinds of layer and from flags. No torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from oracle.declare import UsageError
from oracle.models.model import Attention, Model, Recurrence
from oracle.models.steps import Rows


class Flags(NamedTuple):
    """The sizes that `oracle pages` was given. They win over a model's."""

    layers: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    latent_size: int | None = None
    max_len: int | None = None
    dtype: str | None = None


class Shape(NamedTuple):
    """What one layer caches for a token. One row that is both K and V has no `value_size`."""

    kv_heads: int
    head_size: int
    value_size: int


class Further(NamedTuple):
    """Rows that a layer caches beside K and V. Those of DeepSeek's indexer are always quantised."""

    rows: Rows
    quantised: bool


class Sizes(NamedTuple):
    """A model whose layers only recur has no `layers`, and needs no `max_len`."""

    layers: dict[Shape, int]
    max_len: int
    dtype: str | None  # of the cache
    notes: tuple[str, ...]  # what the figures leave out, or overstate
    further: dict[Further, int]
    recurrences: tuple[Recurrence, ...]
    model_dtype: str | None


def cache_sizes(model: Model | None, flags: Flags) -> Sizes:
    if flags.latent_size and (flags.kv_heads or flags.head_size):
        raise UsageError("give either --latent-size, or --kv-heads and --head-size")
    model = model or Model("", (Attention((0, 0), 0, 0),), counted=False)
    layers: Counter[Shape] = Counter()
    for kind in model.attention:
        if kind.writes_cache:
            layers[_shape(kind, flags)] += kind.count
    notes = tuple(dict.fromkeys(_notes(model)))
    if not layers:
        if not any(each.steps for each in model.recurrences):
            raise UsageError(f"{model.name} keeps no KV cache: it has only {_kinds(model)}")
        return Sizes({}, 0, None, notes, {}, model.recurrences, model.dtype)
    if flags.layers and len(layers) > 1:
        raise UsageError(
            f"--layers does not say which of the model's {len(layers)} shapes of cache are meant."
            " Omit it, or give --kv-heads and --head-size too"
        )
    max_len = flags.max_len or model.max_len
    known = {
        "--layers": flags.layers or model.counted,
        "--kv-heads": all(shape.kv_heads for shape in layers),
        "--head-size": all(shape.head_size for shape in layers),
        "--max-len": max_len,
    }
    if not max_len or not all(known.values()):
        missing = ", ".join(flag for flag, size in known.items() if not size)
        raise UsageError(
            f"the model's sizes are incomplete. Give {missing}, or a config that has them"
        )
    counts = {shape: flags.layers or count for shape, count in layers.items()}
    dtype, further = flags.dtype or model.dtype, _further(model, flags.layers, layers.total())
    return Sizes(counts, max_len, dtype, notes, further, model.recurrences, model.dtype)


def _further(model: Model, given: int | None, caching: int) -> dict[Further, int]:
    """With `--layers`, the same share of the layers has each kind of row."""
    found: Counter[Further] = Counter()
    for kind in model.attention:
        for rows in kind.rows:
            quantised = rows.of_indexer and bool(kind.indexer and kind.indexer.heads)
            found[Further(rows, quantised)] += kind.count
    return {each: -(-count * (given or caching) // caching) for each, count in found.items()}


def _shape(kind: Attention, flags: Flags) -> Shape:
    if flags.latent_size:
        return Shape(1, flags.latent_size, 0)
    if kind.cache == "own":
        head_size, value_size = (flags.head_size or n for n in (kind.head_size, kind.value_size))
        return Shape(flags.kv_heads or kind.heads[1], head_size, value_size)
    if flags.kv_heads or flags.head_size:  # a latent row expands to K and V for every query head
        return Shape(flags.kv_heads or kind.heads[0], flags.head_size or 0, flags.head_size or 0)
    return Shape(kind.heads[1], kind.head_size, 0)


def _kinds(model: Model) -> str:
    return "; ".join(map(str, (*model.attention, *model.recurrences)))


def _notes(model: Model) -> Iterator[str]:
    for kind in model.attention:
        if kind.writes_cache and (kind.window or kind.chunk):
            name = "sliding_window" if kind.window else "attention_chunk_size"
            yield f"{name}: every layer is counted at full length, which is the most"
        if kind.indexer and not any(each.of_indexer for each in kind.rows):
            yield "not counted: any cache of the sparse indexer, for none was seen"
        if any(each.tokens > 1 for each in kind.rows):
            yield "not counted: each sequence's last tokens, which wait to be compressed"
        if kind.cache == "cross":
            yield "not counted: K and V of cross attention"
    for each in model.recurrences:
        if not each.whole:
            some = "some of " * bool(each.steps)
            yield f"not counted: {some}the recurrent state of {each.count} layers ({each.name})"
