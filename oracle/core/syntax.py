"""Reads the oracle's own modules without importing them, and leaves out what only explains."""

from __future__ import annotations

import ast
import functools
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).absolute().parent.parent
_EXPLAINING = {"explain", "diagnose", "picture"}  # modules, packages and functions
_WORDED = ("Mistake", "Explanation")  # each takes a cause and then a sentence
_NO_MEANING = ("ctx", "kind", "type_comment")


class Import(NamedTuple):
    """`from module import name as alias`. A plain `import` has no name."""

    module: str
    name: str
    alias: str


class Module(NamedTuple):
    code: str  # its syntax without words, the same on every version of Python
    imports: list[Import]


@functools.cache
def module(path: Path) -> Module:
    package = ".".join(["oracle", *path.parent.relative_to(PACKAGE).parts])
    return parsed(path.read_bytes(), package)


def parsed(source: str | bytes, package: str = "oracle") -> Module:
    imports: list[Import] = []

    def spell(node: object) -> str:
        if isinstance(node, list):
            return ",".join(filter(None, map(spell, node)))
        if not isinstance(node, ast.AST):
            return "" if node is None else ascii(node)
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Import | ast.ImportFrom):
            found = [each for each in _imports(node, package) if not _explains(each)]
            imports.extend(found)
            return ",".join(f"import({' '.join(each)})" for each in found)
        if isinstance(node, ast.JoinedStr):
            return f"f({text(node)})"
        if _only_words(node):
            return ""
        if isinstance(node, ast.Call) and _name(node.func) in _WORDED:
            del node.args[1:2]
            node.keywords = [each for each in node.keywords if each.arg != "sentence"]
        if isinstance(node, ast.FormattedValue) and node.format_spec:
            node.format_spec = ast.JoinedStr([node.format_spec])
        if isinstance(node, ast.Dict | ast.arguments):  # their lists have None for a gap
            gaps = node.keys if isinstance(node, ast.Dict) else node.kw_defaults
            gaps[:] = [each or ast.Name("-") for each in gaps]
        # Later versions of Python add fields, which are empty in code that earlier ones can read.
        fields = ((x, spell(getattr(node, x, None))) for x in node._fields if x not in _NO_MEANING)
        return f"{type(node).__name__}({';'.join(f'{x}={each}' for x, each in fields if each)})"

    def text(node: ast.expr) -> str:
        """Versions of Python cut an f-string into different pieces."""
        if isinstance(node, ast.JoinedStr):
            return "".join(map(text, node.values))
        return str(node.value).encode().hex() if isinstance(node, ast.Constant) else spell(node)

    return Module(spell(ast.parse(source)), imports)


def with_imports(roots: Iterable[Path], outside: Path | None = None) -> set[Path]:
    """These modules, and those of ours that they import, short of the folder `outside`."""
    found: set[Path] = set()
    waiting = list(roots)
    while waiting:
        path = waiting.pop()
        explains = _EXPLAINING.intersection(path.relative_to(PACKAGE).with_suffix("").parts)
        if path not in found and not explains and not (outside and path.is_relative_to(outside)):
            found.add(path)
            waiting += filter(None, map(_home, module(path).imports))
    return found


def defines(path: Path, op: str) -> bool:
    """Whether the module has `name = "op"`, or a decorated function of that name."""
    if op.encode() not in (source := path.read_bytes()):
        return False
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name, decorator_list=[_, *_]) if name == op:
                return True
            case (
                ast.Assign(targets=[ast.Name("name")], value=ast.Constant(name))
                | ast.AnnAssign(target=ast.Name("name"), value=ast.Constant(name))
                | ast.keyword(arg="name", value=ast.Constant(name))
            ) if name == op:
                return True
    return False


def _imports(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[Import]:
    for each in node.names:
        if isinstance(node, ast.Import):
            yield Import(each.name, "", each.asname or "")
        else:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield Import(source, each.name, each.asname or each.name)


@functools.cache
def _home(wanted: Import) -> Path | None:
    """The file that has what is imported. A package that only hands it on does not count."""
    top, *parts = wanted.module.split(".")
    if top != "oracle":
        return None
    if wanted.name and (submodule := _file([*parts, wanted.name])):
        return submodule
    path = _file(parts)
    if path and path.name == "__init__.py":
        for each in module(path).imports:
            if wanted.name and each.alias == wanted.name and each != wanted:
                return _home(each)
    return path if parts else None


def _file(parts: list[str]) -> Path | None:
    place = PACKAGE.joinpath(*parts)
    return next(filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))), None)


def _explains(imported: Import) -> bool:
    return bool(_EXPLAINING.intersection([*imported.module.split("."), imported.name]))


def _only_words(node: ast.AST) -> bool:
    """A docstring, a function that explains, or imports for a type checker."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    if isinstance(node, ast.If):
        return _name(node.test) == "TYPE_CHECKING" and not node.orelse
    return isinstance(node, ast.FunctionDef) and node.name in _EXPLAINING


def _name(node: ast.expr) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")
