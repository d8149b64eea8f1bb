"""Joining two attention results over disjoint keys."""

from oracle.ops.merge_states.op import MergeStates

OPS = (MergeStates,)
