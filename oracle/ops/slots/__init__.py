"""The ops that turn a block table into slots. docs/ops/slots.md describes them."""

from oracle.ops.slots import ops

__all__ = ["ops"]
