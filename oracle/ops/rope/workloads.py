"""What models ask of RoPE, alone, with the norm and with the write. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oracle.core.workloads import Layout, Part, Size, Task, Values, by_token

if TYPE_CHECKING:
    from oracle.models.model import Attention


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


def _lanes(layer: Attention) -> Values:
    """Where a head's last lanes turn, engines hand the kernel just those."""
    rope = layer.rope
    assert rope
    head_size = rope.size if rope.last and rope.size else layer.head_size
    values: Values = {"heads": layer.heads, "head_size": head_size}
    if rope.size:
        factor = rope.size / head_size
        rounded_down = int(head_size * factor) < rope.size
        values["rotary_factor"] = (rope.size + 0.5) / head_size if rounded_down else factor
    return values if rope.interleaved is None else values | {"interleaved": rope.interleaved}


def _values(layer: Attention) -> Values:
    """A map that no style gives is checked as random maps with the same number on each axis."""
    rope = layer.rope
    assert rope
    counts = rope.axis_map and tuple(map(rope.axis_map.count, range(3)))
    axes: Values = {"sections": rope.sections or counts, "shuffled": bool(counts)}
    axes["section_style"] = rope.section_style or "blocks"
    return _lanes(layer) | axes | ({} if axes["sections"] else {"axis_map": None})


def _after_a_norm(layer: Attention) -> Values | None:
    return None if layer.rope and layer.rope.last else _values(layer)


def _before_a_write(layer: Attention) -> Values | None:
    rope = layer.rope
    assert rope
    plain = layer.cache == "own" and layer.value_size == layer.head_size
    return _lanes(layer) if plain and not (rope.last or rope.sections or rope.axis_map) else None


PARTS = {
    "rope": Part("RoPE", _values),
    "norm_rope": Part("QK norm with RoPE", _after_a_norm),
    "rope_write": Part("RoPE with cache write", _before_a_write),
}
WORKLOADS = [
    by_token("rope", 16384, _rope),
    by_token("norm_rope", 16384, _rope),
    by_token("rope_write", 16384, _rope_write),
]
