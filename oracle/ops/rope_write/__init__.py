"""Rotary position embedding, fused with the cache write."""

from oracle.ops.rope_write.op import RopeWrite

__all__ = ["RopeWrite"]
