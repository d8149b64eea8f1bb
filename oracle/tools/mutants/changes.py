"""The small changes that are made to a kernel's source. Each keeps every line's number."""

from __future__ import annotations

import ast
import copy
import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Edit = tuple[str, ast.expr, ast.expr]  # its kind, a node, and what replaces it

_FLIPPED: dict[type, type] = {
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
}
_MASK_POSITION = {"load": 1, "store": 2, "atomic_add": 2, "atomic_max": 2, "atomic_min": 2}


@dataclass(frozen=True)
class Mutant:
    """One change in one function, which starts at the line `start` of its file."""

    file: str
    start: int
    line: int
    column: int
    kind: str
    before: str
    after: str
    text: str  # of the whole file


def mutants(file: str, text: str, start: int) -> list[Mutant]:
    """Those of the function whose first decorator, or `def`, is on the line `start`."""
    functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    function = next(f for f in functions if _first_line(f) == start)
    nodes = [node for statement in function.body for node in _expressions(statement)]
    operators: list[Callable[[ast.expr], Iterator[Edit]]] = [_compare, _off_by_one, _mask, _cast]
    edits = [edit for node in nodes for operator in operators for edit in operator(node)]
    found = [
        Mutant(
            *(file, start, old.lineno, old.col_offset + 1, kind),
            *(ast.unparse(old), ast.unparse(new), _replaced(text, old, new)),
        )
        for kind, old, new in (*edits, *_strides(nodes), *_annotations(function))
    ]
    return sorted({each.text: each for each in found}.values(), key=lambda m: (m.line, m.column))


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """All that computes something: assertions and printing do not."""
    if isinstance(node, ast.Assert) or _called(node).endswith(("assert", "print", "assume")):
        return
    if isinstance(node, ast.expr):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _expressions(child)


def _compare(node: ast.expr) -> Iterator[Edit]:
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _FLIPPED:
        operators = [_FLIPPED[type(node.ops[0])](), *node.ops[1:]]
        yield "comparison", node, ast.Compare(node.left, operators, node.comparators)


def _off_by_one(node: ast.expr) -> Iterator[Edit]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        if ast.unparse(node.right) == "1":
            yield "off by one", node, node.left
    elif isinstance(node, ast.Call) and _called(node) in ("range", "static_range"):
        for bound in node.args[:2]:
            for operator in (ast.Add(), ast.Sub()):
                yield "off by one", bound, ast.BinOp(bound, operator, ast.Constant(1))
    elif isinstance(node, ast.Call) and _called(node) == "cdiv" and len(node.args) == 2:
        yield "off by one", node, ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1])


def _mask(node: ast.expr) -> Iterator[Edit]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        yield from (("dropped mask", node, side) for side in (node.left, node.right))
    elif isinstance(node, ast.BoolOp):
        yield from (("dropped mask", node, side) for side in node.values)
    elif isinstance(node, ast.Call) and _called(node) == "where" and len(node.args) == 3:
        yield from (("dropped mask", node, side) for side in node.args[1:] if _varies(side))
    elif isinstance(node, ast.Call) and (position := _MASK_POSITION.get(_called(node))):
        bare = copy.copy(node)
        bare.args = node.args[:position]
        dropped = ("mask", "other", "boundary_check", "padding_option")
        bare.keywords = [each for each in node.keywords if each.arg not in dropped]
        if (bare.args, bare.keywords) != (node.args, node.keywords):
            yield "dropped mask", node, bare


def _cast(node: ast.expr) -> Iterator[Edit]:
    if isinstance(node, ast.Call) and _called(node) in ("to", "cast"):
        operands = [*node.args, *(each.value for each in node.keywords)]
        if len(operands) == 1 and isinstance(node.func, ast.Attribute):
            operands.insert(0, node.func.value)
        if len(operands) == 2 and _is_int64(operands[1]):
            yield "dropped int64", node, operands[0]


def _annotations(function: ast.FunctionDef) -> Iterator[Edit]:
    for parameter in function.args.args:
        if isinstance(wide := parameter.annotation, ast.Attribute) and _is_int64(wide):
            yield "dropped int64", wide, ast.Attribute(wide.value, "int32")


def _strides(nodes: list[ast.expr]) -> Iterator[Edit]:
    """Each use of a stride takes that of a neighbour: another axis, or another tensor."""
    indexed = [node.value for node in nodes if isinstance(node, ast.Subscript)]
    uses = [node for node in nodes if _is_stride(node) and node not in indexed]
    known = {ast.unparse(node): node for node in uses}
    for node in uses:
        for name in _neighbours(ast.unparse(node), list(known)):
            yield "swapped stride", node, known[name]


def _neighbours(name: str, names: list[str]) -> list[str]:
    """For each word of the name, the likest other name that differs only there."""

    def likeness(other: str) -> tuple[bool, float]:
        twins = _without_kv(other) == _without_kv(name)
        return twins, difflib.SequenceMatcher(None, name, other).ratio()

    words, others = _words(name), sorted(set(names) - {name})
    by_place: dict[int, str] = {}
    for other in sorted(others, key=likeness, reverse=True):
        if len(_words(other)) == len(words):
            places = [i for i, word in enumerate(_words(other)) if word != words[i]]
            if len(places) == 1:
                by_place.setdefault(places[0], other)
    return list(by_place.values()) or sorted(others, key=likeness)[-1:]


def _without_kv(name: str) -> str:
    return re.sub("[kvKV]", "k", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Za-z]+|\d+", name)


def _is_stride(node: ast.expr) -> bool:
    name = node.value if isinstance(node, ast.Subscript) else node
    read = isinstance(getattr(node, "ctx", None), ast.Load)
    return read and isinstance(name, ast.Name) and "stride" in name.id.lower()


def _is_int64(node: ast.expr) -> bool:
    return ast.unparse(node).endswith("int64")


def _varies(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Name) and each.id != "float" for each in ast.walk(node))


def _called(node: ast.AST) -> str:
    """The last name of what a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _replaced(text: str, old: ast.expr, new: ast.expr) -> str:
    """Columns count bytes."""
    lines = text.encode().splitlines(keepends=True)
    last = old.end_lineno or old.lineno
    head = b"".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
    tail = lines[last - 1][old.end_col_offset :] + b"".join(lines[last:])
    breaks = ("\n" + " " * old.col_offset) * (last - old.lineno)
    return f"{head.decode()}({ast.unparse(new)}{breaks}){tail.decode()}"
