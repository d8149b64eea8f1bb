# mypy: ignore-errors
# ruff: noqa: PTH120
"""Loads the kernel, and what it needs to run without a GPU."""

import base64  # noqa: F401 (for scripts)
import contextlib
import importlib.util
import os
import pickle  # noqa: F401 (for scripts)
import re
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

from .with_torch import finished


def load(place, name, folder):
    place, name = *sys.argv[1:], *(place, name)[len(sys.argv) - 1 :]
    sys.path += [os.path.dirname(place), folder]
    if not importlib.util.find_spec("oracle"):  # its decorator only declares
        oracle = sys.modules["oracle"] = mock.MagicMock(kernel=lambda *_, **__: lambda f: f)
        oracle.Unsupported = type("Unsupported", (Exception,), {})
    file = place.endswith(".py")
    return (runpy.run_path(place) if file else vars(importlib.import_module(place)))[name]


def load_member(place, name, folder):
    """What a name such as `Backend.norm` or `VARIANTS.0` stands for, before any check begins."""
    place, name = *sys.argv[1:], *(place, name)[len(sys.argv) - 1 :]
    sys.path += [os.path.dirname(place), folder]
    if not importlib.util.find_spec("oracle"):
        oracle = sys.modules["oracle"] = mock.MagicMock(kernel=lambda *_, **__: lambda f: f)
        oracle.Unsupported = type("Unsupported", (Exception,), {})
        sys.modules["oracle.declare"] = oracle
    importlib.import_module("oracle").check = mock.Mock(side_effect=GeneratorExit)
    if place.endswith(".json"):  # FlashInfer Trace
        holder = importlib.import_module("oracle.trace.target").load(Path(place).resolve())
    elif Path(place).is_file():
        holder = sys.modules["_target"] = types.ModuleType("_target")
        holder.__file__ = place
        with contextlib.suppress(GeneratorExit):
            exec(compile(Path(place).read_bytes(), place, "exec"), vars(holder))
    else:
        holder = importlib.import_module(place)
    for part in name.split("."):
        if isinstance(holder, dict):
            by_place = {f"item{index}": each for index, each in enumerate(holder.values())}
            by_key = {re.sub(r"\W+", "_", str(key)).strip("_"): holder[key] for key in holder}
            holder = (by_place | by_key)[part]
        else:
            holder = holder[int(part)] if part.isdigit() else getattr(holder, part)
    return holder


def under_checks(kernel):
    """The interpreter stops an access that is out of bounds, a race, and what does not compile."""
    from oracle.runtimes import compiled, interpreters

    def checked(**arguments):
        tensors = {name: x for name, x in arguments.items() if hasattr(x, "data_ptr")}
        with interpreters.watch(tensors), compiled.as_far_as("whole"):
            returned = kernel(**arguments)
            return finished(returned() if callable(returned) else returned)

    return checked
