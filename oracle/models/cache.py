"""The shapes of a model's KV cache, from its kinds of layer and from flags. No torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from oracle.declare import UsageError
from oracle.models.model import Attention, Model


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


class Sizes(NamedTuple):
    layers: dict[Shape, int]
    max_len: int
    dtype: str | None
    notes: tuple[str, ...]  # what the figures leave out, or overstate


def cache_sizes(model: Model | None, flags: Flags) -> Sizes:
    if flags.latent_size and (flags.kv_heads or flags.head_size):
        raise UsageError("give either --latent-size, or --kv-heads and --head-size")
    model = model or Model("", (Attention((0, 0), 0, 0),), counted=False)
    layers: Counter[Shape] = Counter()
    for kind in model.attention:
        if kind.writes_cache:
            layers[_shape(kind, flags)] += kind.count
    if not layers:
        raise UsageError(f"{model.name} keeps no KV cache: it has only {_kinds(model)}")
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
    return Sizes(counts, max_len, flags.dtype or model.dtype, tuple(dict.fromkeys(_notes(model))))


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
        if kind.topk or "indexer" in (kind.unusual or ""):
            yield "not counted: the sparse indexer's own cache"
        if kind.compression:
            rate, count = kind.compression, kind.count
            yield f"not counted: a compressed row for every {rate} tokens, in {count} layers"
        if kind.cache == "cross":
            yield "not counted: K and V of cross attention"
    for each in model.recurrences:
        yield f"not counted: the recurrent state of {each.count} layers ({each.name})"
