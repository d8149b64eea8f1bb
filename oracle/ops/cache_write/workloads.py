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
    """A latent row has two pieces: the compressed lanes, and the rotary ones."""
    k, v = layer.head_size, layer.value_size
    k, v = (v, k - v) if layer.cache == "latent" else (k, v)
    row = layer.head_size if layer.cache != "own" and layer.heads[1] == 1 else None
    sizes: Values = {"heads": layer.heads, "head_size": k, "value_size": v, "row": row}
    return sizes if 0 < v <= k else None


PARTS = {"cache_write": Part("cache write", _values, "oracle.ops.cache_write.one_kind:WriteKind")}
WORKLOADS = [by_token("cache_write", 16384, _write)]
