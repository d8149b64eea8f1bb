"""lmdeploy's cache writes, and its copy of pages."""

from torch import Tensor

from oracle.declare import Unsupported
from oracle.targets.lmdeploy.common import CUDA, PAGE, POLICIES, kernel, quantised, release

fill = release.entry("fill_kv_cache", f"{CUDA}.fill_kv_cache")
copy_blocks = release.entry("copy_cache_blocks", f"{CUDA}.copy_cache")


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel(
    "cache_write", cache_dtypes=["auto", *POLICIES], page_sizes=[PAGE],
    head_sizes=[64, 96, 128, 256], assumes=["no_empty_sequences"],
)
def cache_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, query_start: Tensor,
    seq_lens: Tensor, max_query_len: int, block_table: Tensor, k_scale_tensor: Tensor,
    v_scale_tensor: Tensor,
) -> None:
    fill(
        key, value, k_cache, v_cache, query_start[:-1], query_start.diff(), seq_lens,
        max_query_len, block_table, **quantised(k_cache, k_scale_tensor, v_scale_tensor),
    )


@kernel("copy_pages", assumes=["dense_inputs"])
def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    if source is not target:
        raise Unsupported("lmdeploy's copy is within one pool")
    copy_blocks(target, 0, pairs[:, 0].contiguous(), pairs[:, 1].contiguous(), 1)
