"""What models ask of RoPE, alone, with the norm and with the write. No torch."""

from collections.abc import Sequence

from oracle.core.workloads import Layout, Part, Size, Task, by_token


def _rope(task: Task, sizes: Sequence[Size]) -> Layout:
    """q and k are read and written, and each position's row of the float32 table is read."""
    heads, head_size = task.layer.heads, task.layer.head_size
    rows, positions = sum(size.rows for size in sizes), max(size.tokens for size in sizes)
    case = {"dtype": task.dtype, "tokens": rows, "heads": list(heads), "head_size": head_size}
    return Layout(
        case | {"exponents": [-11, 3], "max_position": positions - 1},
        [{"probe": probe} for probe in ("spike", "offset") * (len(sizes) > 1) + ("normal",)],
        f"{task.heads_in_words}, {task.dtype}",
        (2 * rows * sum(heads) * task.itemsize + 4 * positions) * head_size,
    )


def _rope_write(task: Task, sizes: Sequence[Size]) -> Layout:
    """Beyond what RoPE moves, v is read and both are written to the cache."""
    elements = sum(size.rows for size in sizes) * task.layer.heads[1] * task.layer.head_size
    return Layout(
        task.paged(sizes) | {"cached_positions": True},
        [{"probe": "ties"}] * (len(sizes) > 1) + [{"probe": "normal"}],
        f"{task.heads_in_words}, {task.pool_in_words}",
        _rope(task, sizes).bytes + elements * (task.itemsize + 2 * task.cache_itemsize),
    )


PARTS = {
    "rope": Part("RoPE"),
    "norm_rope": Part("QK norm with RoPE"),
    "rope_write": Part("RoPE with cache write"),
}
WORKLOADS = [
    by_token("rope", 16384, _rope),
    by_token("norm_rope", 16384, _rope),
    by_token("rope_write", 16384, _rope_write),
]
