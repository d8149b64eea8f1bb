"""A test oracle for the kernels that serve language models. Importing it imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from oracle.declare import Unsupported, UsageError, kernel

if TYPE_CHECKING:
    from oracle import reference, strategies
    from oracle.api import check, check_ranks, check_serving, replay
    from oracle.harness import Harness
    from oracle.spec.definition import op
    from oracle.spec.keywords import axis, below, offsets, pool
    from oracle.traffic.capturing import capture
    from oracle.verification import Inconclusive, verify

__version__ = "0.1.0"
__all__ = [
    "Harness",
    "Inconclusive",
    "Unsupported",
    "UsageError",
    "axis",
    "below",
    "capture",
    "check",
    "check_ranks",
    "check_serving",
    "kernel",
    "offsets",
    "op",
    "pool",
    "reference",
    "replay",
    "strategies",
    "verify",
]

_HOMES = {
    **dict.fromkeys(("check", "check_ranks", "check_serving", "replay"), "api"),
    "Harness": "harness",
    "op": "spec.definition",
    **dict.fromkeys(("axis", "below", "offsets", "pool"), "spec.keywords"),
    "capture": "traffic.capturing",
    **dict.fromkeys(("Inconclusive", "verify"), "verification"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"oracle.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"oracle.{name}")
    raise AttributeError(f"module 'oracle' has no attribute {name!r}")
