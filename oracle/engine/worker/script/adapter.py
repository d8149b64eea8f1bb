"""The few lines of a built-in engine's adapter, so that its script needs only the engine."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Collection
from types import FunctionType, ModuleType

from oracle.declare import Unsupported
from oracle.engine.worker.script.linker import defines, names
from oracle.engine.worker.script.literals import wrapped

_MOST_LINES = 80
_CONSTANT = re.compile(r"(?:[-\d.e+,:()\[\]{} ]|True|False|None|torch\.\w+|'[^']*')+")


class _Tied(Exception):
    """The adapter needs more of the oracle than can be written out."""


def carried(kernel: object, taken: Collection[str]) -> str | None:
    """Statements that define `adapter`, and none of the names that are `taken`."""
    carrier = _Carrier(taken)
    try:
        carrier.define("adapter", getattr(kernel, "__wrapped__", kernel), None)
    except (_Tied, OSError):
        return None
    definitions = "".join(f"\n{x}\n" if x.startswith("def ") else f"{x}\n" for x in carrier.lines)
    return definitions if definitions.count("\n") <= _MOST_LINES else None


class _Carrier:
    def __init__(self, taken: Collection[str]) -> None:
        self.lines: list[str] = []
        self._taken = taken
        self._values: dict[str, object] = {}

    def define(self, name: str, value: object, home: ModuleType | None) -> None:
        """`home` is the module in which `name` has this value."""
        if self._values.get(name, self) is value or name == "torch":
            return
        if name in self._values or (name in self._taken and not inspect.ismodule(value)):
            raise _Tied
        self._values[name] = value
        if line := self._statement(name, _loaded(value), home):
            self.lines.append(line)

    def _statement(self, name: str, value: object, home: ModuleType | None) -> str:
        module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        own, ours = getattr(value, "__name__", ""), str(module).partition(".")[0] == "oracle"
        if value is Unsupported:
            return f'{name} = type("Unsupported", (Exception,), {{}})'
        if isinstance(value, FunctionType) and module.startswith("oracle.targets."):
            return self._function(name, value)
        if isinstance(value, functools.partial) and not value.args:
            self.define("functools", functools, None)
            self.define(inner := getattr(value.func, "__name__", "inner"), value.func, None)
            given = "".join(f", {x}={_constant(y)}" for x, y in value.keywords.items())
            return wrapped(f"{name} = functools.partial({inner}{given})")
        alias = f" as {name}" * (name != own)
        if inspect.ismodule(value) and not ours:
            return f"import {own}{alias}"
        if not ours and getattr(sys.modules.get(module), own, self) is value:
            line = f"from {module} import {own}{alias}"
            return line if len(line) <= 100 else f"from {module} import (\n    {own}{alias},\n)"
        if _CONSTANT.fullmatch(repr(value)):
            return f"{name} = {value!r}"
        return self._assignment(name, home)

    def _function(self, name: str, function: FunctionType) -> str:
        """Without its decorators and annotations."""
        source = textwrap.dedent(inspect.getsource(function))
        if function.__closure__ or function.__name__ == "<lambda>":
            raise _Tied
        node = ast.parse(source).body[0]
        assert isinstance(node, ast.FunctionDef)
        for each in ast.walk(node.args):
            if isinstance(each, ast.arg):
                each.annotation = None
        used = {x for part in (node.args, *node.body) for x in names(part)}
        self._needs(
            used - {*function.__code__.co_varnames, *function.__code__.co_cellvars}, function
        )
        heading = wrapped(f"def {name}({ast.unparse(node.args)}):")
        return "\n".join([heading, *source.splitlines()[node.body[0].lineno - 1 :]])

    def _assignment(self, name: str, home: ModuleType | None) -> str:
        source = inspect.getsource(home) if home else ""
        found = [x for x in ast.parse(source).body if [*defines(x)] == [name]]
        if len(found) != 1 or not isinstance(found[0], ast.Assign):
            raise _Tied
        self._needs(names(found[0].value), home)
        return ast.get_source_segment(source, found[0]) or ""

    def _needs(self, used: set[str], user: object) -> None:
        home = inspect.getmodule(user)
        for name in sorted(used & vars(home).keys()):
            self.define(name, vars(home)[name], home)


def _loaded(value: object) -> object:
    """The engine's own function, for one that imports it at the first call."""
    if isinstance(value, FunctionType) and value.__code__.co_freevars == ("entry",):
        return inspect.getclosurevars(value).nonlocals["entry"]()
    return value


def _constant(value: object) -> str:
    if not _CONSTANT.fullmatch(repr(value)):
        raise _Tied
    return repr(value)
