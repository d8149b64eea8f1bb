"""Picks the definitions of the kit that a script uses."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

_KIT = Path(__file__).parent / "kit"


def link(program: str, files: Sequence[str]) -> tuple[str, str]:
    """The imports and the definitions that `program` needs from these files of the kit."""
    known = {name: source for file in files for name, source in _definitions(file)}
    tree = ast.parse(program)
    own = {name for node in tree.body for name in _defines(node)}
    needed: set[str] = set()
    waiting = _names(tree)
    while waiting := (waiting & known.keys()) - needed - own:
        needed |= waiting
        waiting = {name for each in waiting for name in _names(ast.parse(known[each]))}
    sources = list(dict.fromkeys(source for name, source in known.items() if name in needed))
    imports = [each for each in sources if each.startswith(("import ", "from "))]
    rest = [each for each in sources if each not in imports]
    return "\n".join(sorted(imports, key=lambda line: (line[0] == "f", line))), "\n\n\n".join(rest)


@functools.cache
def _definitions(file: str) -> list[tuple[str, str]]:
    text = (_KIT / f"{file}.py").read_text("utf-8")
    nodes = ast.parse(text).body
    return [(name, ast.get_source_segment(text, n) or "") for n in nodes for name in _defines(n)]


def _defines(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Assign):
        yield from _names(node.targets[0])
    elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
        yield from (each.asname or each.name for each in node.names)


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
