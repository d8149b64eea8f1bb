"""This has moved to `oracle.core.workloads`."""

from oracle.core.workloads import Task

__all__ = ["Task"]
