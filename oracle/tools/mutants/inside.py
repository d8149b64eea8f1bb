"""What an audit does inside a worker."""

from __future__ import annotations

import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Protocol

from oracle.runtimes.hooks import after_import

_KINDS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
_launched: set[FunctionType] = set()


class _Jitted(Protocol):
    fn: FunctionType


def mutate(service: object, file: str, text: str) -> None:
    """Triton compiles and interprets the text that `inspect` gives it, so no file need change."""
    linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")], file)


def watch_launches(service: object) -> None:
    """From now on, note each Triton function that is launched."""
    _watch_launches()


@functools.cache
def _watch_launches() -> None:
    def noted(run: Callable[..., object]) -> Callable[..., object]:
        def launch(self: _Jitted, *args: object, **kwargs: object) -> object:
            _launched.add(self.fn)
            return run(self, *args, **kwargs)

        return launch

    def watch(module: ModuleType) -> None:
        kind = getattr(module, _KINDS[module.__name__])
        kind.run = noted(kind.run)

    for name in _KINDS:
        after_import(name, watch)


def launched(service: object) -> list[tuple[str, int]]:
    """The file and first line of each function launched since the last time, and of its callees."""
    found: set[FunctionType] = set()
    waiting = set(_launched)
    _launched.clear()
    while waiting := {each for each in waiting if _is_users(each)} - found:
        found |= waiting
        waiting = {callee for each in waiting for callee in _callees(each)}
    return sorted((each.__code__.co_filename, each.__code__.co_firstlineno) for each in found)


def source(service: object, file: str) -> str:
    return "".join(linecache.getlines(file))


def _is_users(function: FunctionType) -> bool:
    return not str(function.__module__).startswith(("triton.", "torch."))


def _callees(function: FunctionType) -> Iterator[FunctionType]:
    names = function.__code__.co_names
    seen = [function.__globals__.get(name) for name in names]
    seen += inspect.getclosurevars(function).nonlocals.values()
    seen += [vars(each).get(name) for each in seen if inspect.ismodule(each) for name in names]
    kinds = tuple(getattr(sys.modules[m], kind) for m, kind in _KINDS.items() if m in sys.modules)
    return (each.fn for each in seen if isinstance(each, kinds))
