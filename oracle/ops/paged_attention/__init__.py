"""Attention over a paged KV cache: ragged prefill and decode."""

from oracle.ops.paged_attention.op import PagedAttention

__all__ = ["PagedAttention"]
