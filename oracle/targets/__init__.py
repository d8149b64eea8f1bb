"""Kernels to check, ours and those of serving engines, each behind `oracle.kernel`."""
