"""The `ssm` op: Mamba-2's recurrence."""

from oracle.ops.state.ssm.op import ssm

__all__ = ["ssm"]
