"""The released home of these names."""

from oracle.ops.rowwise.probes import PROBES, rows, weight

__all__ = ["PROBES", "rows", "weight"]
