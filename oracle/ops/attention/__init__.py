"""Attention over a paged cache, and its forms."""

from oracle.ops.attention.mla import MlaAttention
from oracle.ops.attention.op import PagedAttention
from oracle.ops.attention.partitioned import PartitionedDecode
from oracle.ops.attention.sparse import SparseAttention
from oracle.ops.attention.write import WriteAttention

__all__ = [
    "MlaAttention",
    "PagedAttention",
    "PartitionedDecode",
    "SparseAttention",
    "WriteAttention",
]
