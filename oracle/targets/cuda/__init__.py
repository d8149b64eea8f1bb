"""Our own CUDA kernels. They assume nothing about unused memory, strides or the pool's size."""

from oracle.targets.cuda.attention import (
    mla_attention,
    paged_attention,
    paged_attention_v1,
    paged_attention_v2,
)
from oracle.targets.cuda.cache import cache_write, cache_write_x_packed, copy_pages
from oracle.targets.cuda.delta import delta_rule
from oracle.targets.cuda.norm import qk_norm
from oracle.targets.cuda.top_k import top_k

__all__ = [
    "cache_write",
    "cache_write_x_packed",
    "copy_pages",
    "delta_rule",
    "mla_attention",
    "paged_attention",
    "paged_attention_v1",
    "paged_attention_v2",
    "qk_norm",
    "top_k",
]
