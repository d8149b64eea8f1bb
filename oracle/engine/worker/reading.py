"""What a kernel's code shows before it runs: the functions that it reaches, and their constants.

Names are followed through globals, closures, classes and wrappers. Nothing is imported or called.
"""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

_FRAMEWORKS = {"torch", "triton", "jax", "jaxlib", "numpy", "oracle", *sys.stdlib_module_names}
_KERNELS_IN_FRAMEWORKS = ("oracle.targets.", "oracle.tools.zoo.", "jax.experimental.pallas.ops.")
# Where the objects of those packages keep a function, its autotuned values, a constexpr or a file.
_WRAPPED = (
    *("__wrapped__", "fn", "_init_fn", "_fun"),
    *("configs", "kwargs", "values", "value", "file"),
)
_NATIVE = (".cu", ".cuh", ".cpp", ".h")
_NATIVE_CONSTANT = re.compile(r"(?:[<>=%]|#define\s+\w+\s)\s*\(?(\d{1,9})[uUlL]*(?![\w.])")
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 256  # of a container. A larger one is data


class Reading(NamedTuple):
    """Each list begins with what is nearest to the kernel's own function."""

    codes: list[CodeType]
    constants: list[int]
    native: list[str]  # each C++ source, with the headers that it includes from beside it


class _Source(str):
    """C++, as opposed to any other text."""


_read: dict[int, tuple[object, Reading]] = {}


def read(function: Callable[..., object]) -> Reading:
    """The first reading is kept, since calls may change what the kernel's globals hold."""
    if id(function) not in _read:
        found = list(_reachable(function))
        codes = [each for each in found if type(each) is CodeType]
        numbers = [abs(each) for each in found if type(each) is int]
        native = [str(each) for each in found if type(each) is _Source]
        _read[id(function)] = function, Reading(codes, list(dict.fromkeys(numbers)), native)
    return _read[id(function)][1]


def _reachable(root: object) -> Iterator[object]:
    queue = collections.deque([root])
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        if id(thing := queue.popleft()) not in seen:
            seen[id(thing)] = thing  # kept, so that no id is used again
            yield thing
            queue += _parts(thing)


def _parts(thing: object) -> list[object]:
    """Types are compared exactly, because asking a lazy object for its class may load it."""
    if type(thing) is FunctionType:
        return _of_function(thing) if _is_own(thing.__globals__.get("__name__")) else _held(thing)
    if type(thing) is CodeType:
        return list(thing.co_consts)
    if type(thing) is MethodType or type(thing) is staticmethod or type(thing) is classmethod:
        return [thing.__func__, getattr(thing, "__self__", None)]
    if type(thing) is partial:
        return [thing.func, thing.args, thing.keywords]
    if type(thing) is str:
        return [_Source(thing)] if "__global__" in thing else []
    if issubclass(type(thing), Path):
        return [_Source(_with_headers(Path(str(thing))))]
    if type(thing) is _Source:
        return _native_constants(thing)
    if type(thing) is dict:
        return list(thing.values()) if len(thing) <= _MOST_ITEMS else []
    if type(thing) is list or type(thing) is tuple:
        return list(thing) if len(thing) <= _MOST_ITEMS else []
    if type(thing) is frozenset:  # as in `size in {48, 96}`
        return [*sorted(each for each in thing if type(each) is int)]
    return _held(thing)


def _held(thing: object) -> list[object]:
    """All that a class or an instance of the kernel's own has, and what a framework's wraps."""
    state, kind = _state(thing), type(thing)
    if issubclass(kind, ModuleType):
        return []
    if issubclass(kind, type):
        members = [x for name, x in state.items() if name != "__firstlineno__"]
        return members if _is_own(state.get("__module__")) else []
    if _is_own(kind.__module__):
        return [*state.values(), *kind.__mro__]
    return [state[name] for name in _WRAPPED if name in state]


def _of_function(function: FunctionType) -> list[object]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is CodeType]
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    found = [function.__code__, function.__defaults__, function.__kwdefaults__, *_held(function)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            found.append(cell.cell_contents)
    found += _named(function.__globals__, names)
    for each in found:  # as in `ops.decode.launch`
        if issubclass(type(each), ModuleType) and _is_own(_state(each).get("__name__")):
            found += [x for x in _named(_state(each), names) if all(x is not y for y in found)]
    texts = [x for x in (*found, *(x for y in codes for x in y.co_consts)) if type(x) is str]
    folder = Path(function.__code__.co_filename).parent
    return found + [folder / text for text in texts if text.endswith(_NATIVE)]


def _named(scope: Mapping[str, object], names: list[str]) -> list[object]:
    return [scope[name] for name in names if name in scope]


def _with_headers(path: Path) -> str:
    files, texts = [path], []
    for file in files:
        texts.append(_text(file))
        named = ((file.parent / x).resolve() for x in re.findall(r'#include "(.+)"', texts[-1]))
        files += [each for each in dict.fromkeys(named) if each not in files]
    return "\n".join(texts)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text() if path.suffix in _NATIVE else ""
    return ""


def _native_constants(source: str) -> list[object]:
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", source)
    return [int(digits) for digits in _NATIVE_CONSTANT.findall(code)]


def _state(thing: object) -> Mapping[str, object]:
    with contextlib.suppress(AttributeError, TypeError):
        return dict(object.__getattribute__(thing, "__dict__"))
    return {}


def _is_own(module: object) -> bool:
    name = f"{module}."
    return name.partition(".")[0] not in _FRAMEWORKS or name.startswith(_KERNELS_IN_FRAMEWORKS)
