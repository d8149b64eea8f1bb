"""What models ask of the copy. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oracle.core.workloads import Layout, Part, Size, Task, Values, by_token

if TYPE_CHECKING:
    from oracle.models.model import Attention


def _copy(task: Task, sizes: Sequence[Size]) -> Layout:
    """The pages that hold so many tokens, of K."""
    kv_heads, head_size = task.layer.heads[1], task.layer.head_size
    pairs = sum(size.seqs * -(-size.tokens // task.page_size) for size in sizes)
    case = {k: v for k, v in task.paged([Size()]).items() if not k.endswith("scale")}
    page = task.page_size * kv_heads * head_size * task.cache_itemsize
    words = f"{kv_heads} KV heads of {head_size}, {task.pool_in_words}"
    return Layout(case | {"pairs": pairs}, [{}], words, 2 * pairs * page)


def _values(layer: Attention) -> Values | None:
    plain = layer.cache == "own" and layer.value_size == layer.head_size
    return {"heads": layer.heads, "head_size": layer.head_size} if plain else None


PARTS = {"copy_pages": Part("page copy", _values)}
WORKLOADS = [by_token("copy_pages", 32768, _copy)]
