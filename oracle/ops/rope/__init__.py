"""Rotary position embedding of q and k."""

from oracle.ops.rope.op import Rope

__all__ = ["Rope"]
