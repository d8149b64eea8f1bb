"""What models ask of the split and the gather: hidden states, on eight ranks. No torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from oracle.core.workloads import Layout, Part, Size, Task, by_token

_RANKS = 8


def _deal(shards: int, task: Task, sizes: Sequence[Size]) -> Layout:
    """A call reads and writes so many of the shards."""
    tokens, width = sum(size.rows for size in sizes), task.model.hidden_size or 1
    case = {"dtype": task.dtype, "tokens": tokens, "row_shape": [width], "ranks": _RANKS}
    moved = 2 * tokens * width * task.itemsize * shards // _RANKS
    return Layout(case, [{"probe": "bits"}], f"width {width}, {_RANKS} ranks, {task.dtype}", moved)


PARTS: dict[str, Part] = {}
WORKLOADS = [
    replace(by_token(op, 16384, partial(_deal, shards)), latent_ops=(op,))
    for op, shards in (("cp_split", 1), ("cp_gather", _RANKS))
]
