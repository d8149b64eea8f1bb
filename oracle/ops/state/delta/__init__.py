"""The `delta_rule` op. Importing its likely mistakes adds them to it."""

from oracle.ops.state.delta import mistakes, op

__all__ = ["mistakes", "op"]
