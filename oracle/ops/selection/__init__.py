"""The ops that choose a sparse attention's keys. docs/ops/selection.md describes them."""

from oracle.ops.selection import indexer, top_k

__all__ = ["indexer", "top_k"]
