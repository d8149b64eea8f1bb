"""Picks the definitions of the kit that a script uses."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_KIT = Path(__file__).parent / "kit"


def link(program: str, files: Sequence[str], rewritten: Mapping[str, str]) -> list[str]:
    """The imports and the definitions that `program` needs from these files of the kit."""
    known = {name: source for file in files for name, source in _definitions(file)}
    for old, new in rewritten.items():
        known = {name: source.replace(old, new) for name, source in known.items()}
    tree = ast.parse(program)
    own = {name for node in tree.body for name in defines(node)}
    needed: set[str] = set()
    waiting = names(tree) | {"sys", "traceback"}
    while waiting := (waiting & known.keys()) - needed - own:
        needed |= waiting
        waiting = {name for each in waiting for name in names(ast.parse(known[each]))}
    return list(dict.fromkeys(source for name, source in known.items() if name in needed))


@functools.cache
def _definitions(file: str) -> list[tuple[str, str]]:
    text = (_KIT / f"{file}.py").read_text("utf-8")
    nodes = ast.parse(text).body
    return [(name, ast.get_source_segment(text, n) or "") for n in nodes for name in defines(n)]


def defines(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Subscript):
        yield from names(node.targets[0])
    elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
        yield from (each.asname or each.name.partition(".")[0] for each in node.names)


def names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


@functools.cache
def kit_names() -> set[str]:
    return {name for file in _KIT.glob("*.py") for name, _ in _definitions(file.stem)}
