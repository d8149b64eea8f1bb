"""FlashInfer's write to a paged cache."""

from torch import Tensor

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, HEAD_SIZES, api, refusals


# It checks that "k/v strides must be identical", and launches a grid of 0 for no tokens.
@kernel(
    "cache_write", **GPU, head_sizes=HEAD_SIZES, assumes=["same_kv_strides", "no_empty_sequences"]
)
@refusals()
def append(
    key: Tensor,
    value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    last_page_len: Tensor,
) -> None:
    tokens, table = (key, value, batch_indices, positions), (kv_indices, kv_indptr, last_page_len)
    api("append_paged_kv_cache", "page")(*tokens, (k_cache, v_cache), *table)
