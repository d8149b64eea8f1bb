"""Finds the kernels of a module, as its callers get them."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, MethodType, ModuleType

from oracle.declare import WITNESSES, Kernel, declaration

_DEPTH = 8  # of classes and containers in one another, and of the objects in a wrapper
_REMEDY = "give it a name of its own at the top of the file, or in a class, list or dict there"
# What each module declared while it was imported, and at which line.
_declared: dict[str, list[tuple[Kernel, int]]] = collections.defaultdict(list)


@contextlib.contextmanager
def witnessed() -> Iterator[None]:
    """Note the declarations of the modules that are imported meanwhile, so that none is lost."""

    def note(kernel: Kernel) -> None:
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "<module>":
                _declared[frame.f_globals.get("__name__", "")].append((kernel, line))
                return

    WITNESSES.append(note)
    try:
        yield
    finally:
        WITNESSES.remove(note)


def kernels_of(module: ModuleType) -> tuple[dict[str, Kernel], list[str]]:
    """Every kernel by name, and the names of those that the module did not merely import.

    A name is a path with dots: `norm`, `Backend.norm`, `VARIANTS.0`. A kernel that the module
    declared and that has no such name is there too, with its `problem`.
    """
    named, made = dict(_callables(module)), _declared[module.__name__]
    declared = {name: kernel for name, value in named.items() if (kernel := declaration(value))}
    for kernel, _ in made:
        declared |= dict.fromkeys(_wrappers(kernel, module, named, declared), kernel)
    bound = {id(kernel) for name, kernel in declared.items() if inspect.ismethod(named[name])}
    found = {
        name: as_called(kernel, named[name])
        for name, kernel in declared.items()
        if id(kernel) not in bound or inspect.ismethod(named[name])
    }
    imported = [
        name
        for name in found
        if _imported(module, named[name]) or _imported(module, vars(module)[name.split(".")[0]])
    ]
    for kernel, line in made:
        if not any(kernel is each for each in declared.values()):
            problem = f"the kernel that line {line} declares cannot be reached; {_REMEDY}"
            found[f"line_{line}.{_word(_name(kernel))}"] = replace(kernel, problem=problem)
    return found, [name for name in found if name not in imported]


def as_called(kernel: Kernel, outermost: Callable[..., object]) -> Kernel:
    """The kernel with all that was wrapped around it after it was declared."""
    wants = kernel.wants
    if inspect.ismethod(outermost) and (declaration(outermost) or wants[:1] == ("cls",)):
        wants = wants[1:]  # `self` or `cls` is given
    if isinstance(outermost, functools.partial):
        wants = tuple(name for name in wants if name not in outermost.keywords)
    if wants[:1] == ("self",):
        return replace(kernel, problem="it takes `self`; make an instance at the top of the file")
    if outermost is kernel.declared:
        return kernel
    try:
        with contextlib.suppress(ValueError):  # it has no signature to go by
            inspect.signature(outermost, follow_wrapped=False).bind(**dict.fromkeys(wants))
    except TypeError as error:
        problem = (
            f"what wraps it cannot be called by keyword with {', '.join(wants)} ({error});"
            " pass **kwargs on, or put @oracle.kernel on top"
        )
        return replace(kernel, problem=problem)
    return replace(kernel, function=outermost, wants=wants)


def _callables(module: ModuleType) -> Iterator[tuple[str, Callable[..., object]]]:
    """All that is named at the top, and what lies deeper under the shortest name that it has."""
    queue = collections.deque(vars(module).copy().items())
    seen: dict[object, object] = {}  # the values are kept, so that no id is used again
    while queue:
        name, value = queue.popleft()
        key = (id(value.__self__), id(value.__func__)) if type(value) is MethodType else id(value)
        if name.startswith("__") or ("." in name and key in seen):
            continue
        if callable(value):
            yield name, value
        if key not in seen and name.count(".") < _DEPTH:
            queue += ((f"{name}.{label}", member) for label, member in _members(value))
        seen[key] = value


def _members(value: object) -> Iterator[tuple[str, object]]:
    """What an object holds. Only a container's code is run: a lazy object stays lazy."""
    kind = type(value)
    if issubclass(kind, list | tuple) and isinstance(value, list | tuple):
        yield from ((str(index), each) for index, each in enumerate(value))
    elif issubclass(kind, dict) and isinstance(value, dict):
        words = [_word(str(key)) for key in value]
        steady = len(set(words)) == len(words) and all(w and "_at_0x" not in w for w in words)
        labels = words if steady else [f"item{index}" for index in range(len(words))]
        yield from zip(labels, value.values(), strict=True)
    elif issubclass(kind, type) and isinstance(value, type):
        yield from _methods(value, None)
    elif kind.__module__ != "builtins" and not issubclass(kind, ModuleType):
        yield from _methods(kind, value)
        if not callable(value):  # a callable that holds a kernel is a wrapper of it
            with contextlib.suppress(AttributeError, TypeError):
                state = object.__getattribute__(value, "__dict__")
                yield from ((name, each) for name, each in state.items() if _is_public(name))


def _methods(owner: type, instance: object) -> Iterator[tuple[str, object]]:
    """A class's members as its callers get them. Of an instance, only those that are kernels."""
    members = {name: each for base in owner.__mro__[::-1] for name, each in vars(base).items()}
    for name, member in members.items():
        kind = type(member)
        inner = member.__func__ if kind in (staticmethod, classmethod) else member
        if callable(inner) and declaration(inner) if instance is not None else _is_public(name):
            binds = kind in (staticmethod, classmethod, FunctionType)
            yield name, member.__get__(instance, owner) if binds else member


def _is_public(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("__")


def _wrappers(
    kernel: Kernel,
    module: ModuleType,
    named: Mapping[str, Callable[..., object]],
    declared: Mapping[str, Kernel],
) -> list[str]:
    """The names of the kernel's wrappers that do not carry its declaration along."""
    reached = any(kernel is each for each in declared.values())
    plain = {name: value for name, value in named.items() if name not in declared}
    inner = inspect.unwrap(kernel.function)
    name = getattr(inner, "__qualname__", "")
    if name in plain and getattr(inner, "__module__", None) == module.__name__:
        # Its own name is bound to something else, which is what a caller of that name gets.
        code = getattr(inspect.unwrap(plain[name]), "__code__", None)
        replaced = not reached and code is not getattr(inner, "__code__", None)
        if replaced or _holds(plain[name], kernel.declared):
            return [name]
    if reached:
        return []
    return [name for name, value in plain.items() if _holds(value, kernel.declared)]


def _holds(wrapper: object, wanted: object) -> bool:
    """Whether it is in the wrapper's closure or attributes, or in theirs."""
    level, seen = [wrapper], set[int]()
    for _ in range(_DEPTH):
        level = [each for each in level if not issubclass(type(each), type | ModuleType)]
        seen.update(map(id, level))
        parts = (
            [each.__closure__, each.__defaults__, each.__kwdefaults__]
            if type(each) is FunctionType
            else gc.get_referents(each)
            for each in level
        )
        level = list({id(x): x for each in parts for x in each if id(x) not in seen}.values())
        if any(each is wanted for each in level):
            return True
    return False


def _imported(module: ModuleType, value: object) -> bool:
    """Whether it belongs to another module, which is not one of this package's."""
    home = sys.modules.get(getattr(value, "__module__", ""), module)
    inside = f"{home.__name__}.".startswith(f"{module.__name__}.")
    return not inside and any(each is value for each in vars(home).values())


def _name(kernel: Kernel) -> str:
    return getattr(kernel.function, "__name__", kernel.op)


def _word(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")
