"""What models ask of the write. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oracle.core.workloads import Layout, Part, Size, Task, Values, by_token

if TYPE_CHECKING:
    from oracle.models.model import Attention


def _write(task: Task, sizes: Sequence[Size]) -> Layout:
    kv_heads, head_size = task.layer.heads[1], task.layer.head_size
    lanes = task.layer.value_size
    narrow = {"value_size": lanes} if lanes != head_size else {}
    elements = sum(size.rows for size in sizes) * kv_heads * (head_size + lanes)
    probes = [{"probe": "ties"}] * (len(sizes) > 1) + [{"probe": "normal"}]
    values = f", values of {lanes}" * bool(narrow)
    words = f"{kv_heads} KV heads of {head_size}{values}, {task.pool_in_words}"
    moved = elements * (task.itemsize + task.cache_itemsize)
    return Layout(task.paged(sizes) | narrow, probes, words, moved)


def _values(layer: Attention) -> Values | None:
    """A latent row is written as its two pieces: the compressed lanes, and the rotary ones."""
    k, v = layer.head_size, layer.value_size
    k, v = (v, k - v) if layer.cache == "latent" else (k, v)
    if layer.cache == "tied" or not 0 < v <= k:
        return None
    return {"heads": layer.heads, "head_size": k, "value_size": v}


PARTS = {"cache_write": Part("cache write", _values)}
WORKLOADS = [by_token("cache_write", 16384, _write)]
