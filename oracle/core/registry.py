"""Finds ops by name: ours, those that this process has defined, and those that packages ship."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable

from oracle.core.case import require
from oracle.core.op import Op
from oracle.declare import DEFINED, Defined, Kernel, Options, choose, load_shipped_ops

_OURS = "oracle.ops"
_ours: dict[str, Callable[[], type[Op]]] = {}
_others: dict[str, Callable[[], type[Op]]] = {}


def add(
    name: str, op_type: Callable[[], type[Op]], module: str, definition: Defined | None = None
) -> None:
    """An op that is defined again replaces the earlier one, as in a notebook."""
    if module.startswith(f"{_OURS}."):
        _ours[name] = op_type
        return
    require(name not in ops(), f"{name} is one of the oracle's own ops; give yours another name")
    _others[name] = op_type
    if definition:
        DEFINED[name] = definition


@functools.cache
def ops() -> dict[str, type[Op]]:
    """Our own."""
    for module in pkgutil.iter_modules(importlib.import_module(_OURS).__path__, f"{_OURS}."):
        importlib.import_module(module.name)
    return {name: _ours[name]() for name in sorted(_ours)}


def names() -> list[str]:
    return [*ops(), *_others]


def find(name: str) -> type[Op]:
    if name not in names():
        load_shipped_ops()
    return ops().get(name) or _others[choose("op", name, names())]()


def type_of(kernel: Kernel) -> type[Op]:
    return kernel.definition.op_type() if kernel.definition else find(kernel.op)


def bind(kernel: Kernel, device: str = "cpu") -> Op:
    """The kernel's op, once the kernel is known to fit it."""
    op = type_of(kernel)(kernel, device)
    op.validate()
    return op


def unbound(op: str | Defined, options: Options | None = None) -> Op:
    """An op without a kernel: enough to read a case, or to judge a call that is already made."""
    name, definition = (op, None) if isinstance(op, str) else (op.name, op)
    kernel = Kernel(name, lambda: None, (), options or Options(), definition=definition)
    return type_of(kernel)(kernel)
