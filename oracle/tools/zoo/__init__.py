"""Kernels with planted faults, and honest ones, for `oracle audit`.

Each is a target: `oracle check --target oracle.tools.zoo:NAME`.
"""

import importlib
import pkgutil

from oracle.tools.zoo import faults
from oracle.tools.zoo.entry import ENTRIES, KINDS, Entry

__all__ = ["ENTRIES", "KINDS", "Entry"]

importlib.import_module(f"{__name__}.honest")
for _module in pkgutil.iter_modules(faults.__path__, f"{faults.__name__}."):
    importlib.import_module(_module.name)
globals().update({name: entry.declared() for name, entry in ENTRIES.items()})
