# mypy: ignore-errors
"""Runs a Triton kernel without a GPU."""

import collections

from .calling import BUFFERS, SCRATCH


def interpret_triton():
    """With kernel-oracle's repairs, bounds check and compiler. The stock interpreter misleads."""
    try:
        from oracle.runtimes import bounds, compiled, interpreters
    except ImportError:
        raise SystemExit("interpreting Triton needs kernel-oracle installed") from None

    class Arrays(collections.UserDict):
        def items(self):
            return [(name, each.array) for name, each in (BUFFERS | SCRATCH).items()]

    interpreters.prepare(True, lambda: None)
    bounds.watched.set(Arrays())
    compiled.depth.set("whole")
