"""Kernels to check, ours and those of serving engines, each behind `oracle.kernel`."""

OURS = ("triton",)  # what `oracle check` checks when no target is named
