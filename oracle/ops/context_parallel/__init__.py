"""Dealing tokens to the ranks of context parallelism, and collecting them again."""

from oracle.ops.context_parallel.lengths import CpQueryLens
from oracle.ops.context_parallel.rows import CpGather, CpSplit

__all__ = ["CpGather", "CpQueryLens", "CpSplit"]
