"""NVIDIA's `cuda-bindings`, imported when first used, with errors raised rather than returned."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any


@functools.cache
def library(name: str) -> ModuleType:
    return importlib.import_module(f"cuda.bindings.{name}")


def _call(library_name: str, function: str, *arguments: object) -> Any:
    status, *results = getattr(library(library_name), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


nvrtc = functools.partial(_call, "nvrtc")
driver = functools.partial(_call, "driver")
