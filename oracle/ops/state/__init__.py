"""The ops that carry a state from token to token, and keep it in a pool between calls.

Each is written for one sequence, with `recurrence`. docs/ops/state.md describes what they share.
"""

from oracle.ops.state import conv, delta, ssm

__all__ = ["conv", "delta", "ssm"]
