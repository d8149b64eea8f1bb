"""Kernels to check, ours and those of serving engines, each behind `oracle.kernel`."""

OURS = ("triton", "cuda", "pallas", "xla")  # what `oracle check` checks when no target is named
