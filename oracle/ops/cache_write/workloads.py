"""What models ask of the write. No torch."""

from collections.abc import Sequence

from oracle.core.workloads import Layout, Part, Size, Task, by_token


def _write(task: Task, sizes: Sequence[Size]) -> Layout:
    kv_heads, head_size = task.layer.heads[1], task.layer.head_size
    elements = 2 * sum(size.rows for size in sizes) * kv_heads * head_size
    probes = [{"probe": "ties"}] * (len(sizes) > 1) + [{"probe": "normal"}]
    words = f"{kv_heads} KV heads of {head_size}, {task.pool_in_words}"
    moved = elements * (task.itemsize + task.cache_itemsize)
    return Layout(task.paged(sizes), probes, words, moved)


PARTS = {"cache_write": Part("cache write")}
WORKLOADS = [by_token("cache_write", 16384, _write)]
