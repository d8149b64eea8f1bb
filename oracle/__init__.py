"""A test oracle for the kernels that serve language models."""

from oracle.declare import Unsupported, UsageError, kernel

__version__ = "0.1.0"
__all__ = ["Unsupported", "UsageError", "kernel"]
