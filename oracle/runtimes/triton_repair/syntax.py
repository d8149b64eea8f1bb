"""Rewrite a kernel so that Python gives its syntax the meaning that Triton's compiler does.

Run as plain Python, `a and b` on two masks is `b`, `min` of two blocks is the second, and a loop
counts in unbounded integers that have no `.to`.
"""

import ast
import builtins
import functools
import inspect
import itertools
import operator
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic as semantic

from oracle.runtimes import paths
from oracle.runtimes.triton_repair.arithmetic import Patches

MARK = "__oracle_syntax__"  # the name under which a rewritten function finds this module
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)


def rewrite(function: FunctionType, swaps: Mapping[int, object]) -> Callable[..., object]:
    """A copy of `function` to interpret. `swaps` replaces its globals, by their `id`."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    definition = tree.body[0]
    assert isinstance(definition, ast.FunctionDef)
    # Decorators, annotations and defaults were evaluated once, maybe in a scope that is gone.
    definition.decorator_list, definition.returns = [], None
    signature = definition.args
    signature.defaults, signature.kw_defaults = [], [None] * len(signature.kwonlyargs)
    for parameter in (*signature.args, *signature.kwonlyargs):
        parameter.annotation = None
    ast.increment_lineno(tree, first - 1)
    ast.fix_missing_locations(_Compiled(function.__code__.co_filename).visit(tree))

    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    visible = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    scope = {"min": minimum, "max": maximum, MARK: sys.modules[__name__]}
    scope |= {name: swaps.get(id(value), value) for name, value in visible.items()}
    defined: dict[str, FunctionType] = {}
    exec(compile(tree, function.__code__.co_filename, "exec"), scope, defined)
    copy = defined[definition.name]
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def replacements() -> Patches:
    """Operators of `constexpr` that leave a tensor to answer, and do not wrap it as a constant."""

    def yielding(stock: Callable[..., object]) -> Callable[..., object]:
        return lambda self, other: (
            NotImplemented if isinstance(other, tl.tensor) else stock(self, other)
        )

    names = [f"__{name}__" for name in _OPERATORS]
    return {(tl.constexpr, name): yielding(getattr(tl.constexpr, name)) for name in names}


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    name = ast.Attribute(ast.Name(MARK, ast.Load()), helper, ast.Load())
    return ast.copy_location(ast.Call(name, list(arguments), []), arguments[0])


def _deferred(value: ast.expr) -> ast.expr:
    nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    return ast.copy_location(ast.Lambda(nothing, value), value)


class _Compiled(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        """The search wants to know which branches are taken."""
        test = self._noting(node.test)
        notes = [[self._noting(first) for first in body[:1]] for body in (node.body, node.orelse)]
        self.generic_visit(node)
        node.body, node.orelse = [*notes[0], *node.body], [*notes[1], *node.orelse]
        return [test, node]

    def _noting(self, node: ast.expr | ast.stmt) -> ast.stmt:
        file, line = (ast.copy_location(ast.Constant(x), node) for x in (self.file, node.lineno))
        return ast.copy_location(ast.Expr(_call("visit", file, line)), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        unpacks = isinstance(node.targets[0], ast.Tuple)
        node.value = _call("variables" if unpacks else "variable", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _call("variable", node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        loop = node.iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func).split(".")[-1] == "range":
            steps = [*loop.args[2:3], *(each.value for each in loop.keywords if each.arg == "step")]
            names = [
                each for step in steps for each in ast.walk(step) if isinstance(each, ast.Name)
            ]
            loop.func = _call("counter", loop.func, *names)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        reads_value = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return _call("value_of", node.value) if reads_value else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        helper = "conjunction" if isinstance(node.op, ast.And) else "disjunction"
        return _call(helper, *map(_deferred, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negation", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        pairs = zip(node.ops, itertools.pairwise([node.left, *node.comparators]), strict=True)
        links = (ast.copy_location(ast.Compare(a, [op], [b]), node) for op, (a, b) in pairs)
        return _call("conjunction", *map(_deferred, links))


visit = paths.visit


def variable(value: object) -> tl.tensor:
    """A number becomes a run-time scalar when it is assigned."""
    if isinstance(value, tl.constexpr):
        value = value.value
    return semantic.to_tensor(value) if isinstance(value, int | float) else value


def variables(values: Iterable[object]) -> list[tl.tensor]:
    return [variable(value) for value in values]


def value_of(constant: object) -> object:
    """`constant.value`, although constexpr arguments are plain Python values here."""
    return getattr(constant, "value", constant)


def counter(
    stock_range: Callable[..., range], *in_step: object
) -> Callable[..., Iterator[tl.tensor]]:
    """`range`, counting in the widest integer type of its bounds.

    `in_step` has the variables of the step. Only a constant step can count down: with any other,
    the compiled loop goes on while the counter is below its end.
    """
    constant = all(not isinstance(x, tl.tensor) or hasattr(x, "is_constant") for x in in_step)

    def count(*bounds: int, **hints: int) -> Iterator[tl.tensor]:
        dtypes = [variable(bound).dtype for bound in bounds[:3]]
        dtype = functools.reduce(semantic.integer_promote_impl, dtypes, tl.int32)
        step = operator.index(bounds[2] if bounds[2:] else hints.get("step", 1))
        counts: Iterable[int]
        if constant or step > 0:
            counts = stock_range(*bounds, **hints)
        else:
            start, end = map(operator.index, bounds[:2])
            counts = itertools.count(start, step) if start < end else ()
        return (semantic.scalar_constant(i, dtype) for i in counts)

    return count


def _logical(decisive: bool, join: str, *operands: Callable[[], object]) -> object:
    """Constants short-circuit as in Python; tensors are joined element by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    return functools.reduce(getattr(semantic, join), tensors) if tensors else value


conjunction = functools.partial(_logical, False, "logical_and")
disjunction = functools.partial(_logical, True, "logical_or")


def negation(value: object) -> object:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _extreme(name: str, *values: object) -> object:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(getattr(tl, f"{name}imum"), values)
    return getattr(builtins, name)(*values)


minimum = functools.partial(_extreme, "min")
maximum = functools.partial(_extreme, "max")
