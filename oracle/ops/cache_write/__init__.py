"""Writing new tokens' keys and values into a paged cache."""

from oracle.ops.cache_write.op import CacheWrite

__all__ = ["CacheWrite"]
