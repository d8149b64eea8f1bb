"""What models ask of the copy. No torch."""

from collections.abc import Sequence

from oracle.core.workloads import Layout, Part, Size, Task, by_token


def _copy(task: Task, sizes: Sequence[Size]) -> Layout:
    """The pages that hold so many tokens, of K."""
    kv_heads, head_size = task.layer.heads[1], task.layer.head_size
    pairs = sum(size.seqs * -(-size.tokens // task.page_size) for size in sizes)
    case = {k: v for k, v in task.paged([Size()]).items() if not k.endswith("scale")}
    page = task.page_size * kv_heads * head_size * task.cache_itemsize
    words = f"{kv_heads} KV heads of {head_size}, {task.pool_in_words}"
    return Layout(case | {"pairs": pairs}, [{}], words, 2 * pairs * page)


PARTS = {"copy_pages": Part("page copy")}
WORKLOADS = [by_token("copy_pages", 32768, _copy)]
