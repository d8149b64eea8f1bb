"""Kernels with planted faults, and honest ones, for `oracle audit`.

Each is a target: `oracle check --target oracle.tools.zoo:NAME`.
"""

import importlib

from oracle.tools.zoo.entry import ENTRIES, KINDS, Entry

__all__ = ["ENTRIES", "KINDS", "Entry"]

for _module in ("honest", "faults.attention", "faults.others", "faults.held_out"):
    importlib.import_module(f"{__name__}.{_module}")
globals().update({name: entry.declared() for name, entry in ENTRIES.items()})
