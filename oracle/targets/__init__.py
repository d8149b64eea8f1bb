"""Kernels to check, ours and those of serving engines, each behind `oracle.kernel`."""

import importlib
import pkgutil
import sys

from oracle.declare import declaration

OURS = ("triton", "cuda", "pallas", "xla")  # what `oracle check` checks when no target is named


def kernels_in(package: str) -> dict[str, object]:
    """The kernels of every module in a target's folder, by name."""
    found: dict[str, object] = {}
    for module in pkgutil.iter_modules(sys.modules[package].__path__, f"{package}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if declaration(value) and found.setdefault(name, value) is not value:
                raise ValueError(f"{package} has two kernels named {name}")
    return found
