"""The `delta_rule` op. Each module adds its pieces to the one definition."""

from oracle.ops.state.delta import bound, mistakes, op, probes

__all__ = ["bound", "mistakes", "op", "probes"]
