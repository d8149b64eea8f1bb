"""Finds ops by name: each package under `oracle.ops` lists its own in `OPS`."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from oracle.core.op import Op
from oracle.declare import Kernel, Options, choose


@functools.cache
def ops() -> dict[str, type[Op]]:
    root = importlib.import_module("oracle.ops")
    found = pkgutil.iter_modules(root.__path__, f"{root.__name__}.")
    return {op.name: op for each in found for op in importlib.import_module(each.name).OPS}


def find(name: str) -> type[Op]:
    return ops()[choose("op", name, ops())]


def bind(kernel: Kernel, device: str = "cpu") -> Op:
    """The kernel's op, once the kernel is known to fit it."""
    op = find(kernel.op)(kernel, device)
    op.validate()
    return op


def unbound(name: str, options: Options | None = None) -> Op:
    """An op without a kernel: enough to read a case, or to judge a call that is already made."""
    return find(name)(Kernel(name, lambda: None, (), options or Options()))
