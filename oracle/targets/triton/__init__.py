"""Our own Triton kernels. They assume nothing about unused memory, strides or the pool's size."""

from oracle.targets.triton.attention import paged_attention
from oracle.targets.triton.cache import cache_write
from oracle.targets.triton.norm import qk_norm

__all__ = ["cache_write", "paged_attention", "qk_norm"]
