"""Rotary position embedding of q and k, alone or after their norm."""

from oracle.ops.rope.norm import NormRope
from oracle.ops.rope.op import Rope

__all__ = ["NormRope", "Rope"]
