"""Our own Triton kernels. They assume nothing about unused memory, strides or the pool's size."""

from oracle.targets.triton.attention import (
    invariant_attention,
    mla_attention,
    paged_attention,
    quantised_attention,
)
from oracle.targets.triton.cache import cache_write
from oracle.targets.triton.context import (
    cp_gather,
    cp_gather_zigzag,
    cp_query_lens,
    cp_split,
    cp_split_zigzag,
)
from oracle.targets.triton.merge import merge_states
from oracle.targets.triton.norm import qk_norm
from oracle.targets.triton.pages import copy_pages
from oracle.targets.triton.rotary import rope, rope_write

__all__ = [
    "cache_write",
    "copy_pages",
    "cp_gather",
    "cp_gather_zigzag",
    "cp_query_lens",
    "cp_split",
    "cp_split_zigzag",
    "invariant_attention",
    "merge_states",
    "mla_attention",
    "paged_attention",
    "qk_norm",
    "quantised_attention",
    "rope",
    "rope_write",
]
