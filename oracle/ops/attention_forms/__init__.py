"""Attention in other forms. Each inherits the cases, probes, bound and laws of paged attention."""

from oracle.ops.attention_forms.mla import MlaAttention
from oracle.ops.attention_forms.partitioned import PartitionedDecode
from oracle.ops.attention_forms.sparse import SparseAttention
from oracle.ops.attention_forms.write import WriteAttention

__all__ = ["MlaAttention", "PartitionedDecode", "SparseAttention", "WriteAttention"]
