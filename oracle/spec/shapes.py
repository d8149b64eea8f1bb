"""Reads annotations such as `Float[Tensor, "rows 2*width"]`."""

from __future__ import annotations

import ast
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, NoneType, UnionType
from typing import Annotated

import torch

from oracle.core.case import require
from oracle.core.formats import torch_dtype
from oracle.declare import UsageError

Sizes = Mapping[str, int]

# jaxtyping's names. `Float` stands for the dtype of the case.
DTYPES: dict[str, str | None] = {
    "Float": None,
    **{name: name.lower() for name in ("BFloat16", "Float16", "Float32", "Bool", "UInt8")},
    **{f"Int{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "Int": "int64",
    "Float8e4m3fn": "float8_e4m3fn",
    "Float8e5m2": "float8_e5m2",
}
_FUNCTIONS = {"min": min, "max": max}
_ARITHMETIC = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Call, ast.Load)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub)


@dataclass(frozen=True)
class Shape:
    """A tensor's dtype, and an expression for the size of each of its axes."""

    dtype_name: str | None
    dims: tuple[str, ...]
    optional: bool = False

    def dtype(self, of_case: str) -> torch.dtype:
        return torch_dtype(self.dtype_name or of_case)

    @property
    def floating(self) -> bool:
        return self.dtype("float32").is_floating_point

    @property
    def axes(self) -> list[str]:
        return [name for dim in self.dims for name in names_in(dim)]

    def at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(size_of(dim, sizes) for dim in self.dims)


def size_of(dim: str, sizes: Sizes) -> int:
    return sizes[dim] if dim in sizes else int(eval(_compiled(dim), dict(_FUNCTIONS), sizes))


def names_in(dim: str) -> list[str]:
    return [name for name in _compiled(dim).co_names if name not in _FUNCTIONS]


@functools.cache
def _compiled(dim: str) -> CodeType:
    try:
        nodes = list(ast.walk(tree := ast.parse(dim, mode="eval")))[1:]
    except SyntaxError:
        nodes = []
    require(
        nodes and dim not in ("...", "_") and all(map(_is_arithmetic, nodes)),
        f"cannot read the axis {dim!r}. Give each axis a name or an expression such as 2*width,"
        " and flatten batch axes into one",
    )
    return compile(tree, "<axis>", "eval")


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS
    return isinstance(node, _ARITHMETIC + _OPERATORS)


@dataclass(frozen=True)
class _StandIn:
    """Stands for a name of jaxtyping's that was imported for type checkers only."""

    name: str

    def __getitem__(self, item: tuple[object, str]) -> object:
        return Annotated[torch.Tensor, self.name, item[1]]


def hints_of(thing: Callable[..., object], scope: Mapping[str, object]) -> dict[str, object]:
    """Those of a function or a class, with the ones that are text evaluated in `scope`."""
    names = {**{name: _StandIn(name) for name in DTYPES}, "Tensor": torch.Tensor, **scope}
    found = {}
    for name, hint in inspect.get_annotations(thing).items():
        hint = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
        try:
            found[name] = eval(hint, names) if isinstance(hint, str) else hint
        except Exception as error:
            raise UsageError(f"cannot read the annotation of {name}: {error}") from None
    return found


def without_none(hint: object) -> tuple[object, bool]:
    """The annotation less its `| None`, and whether it had that."""
    if typing.get_origin(hint) not in (typing.Union, UnionType):
        return hint, False
    options = typing.get_args(hint)
    return next(each for each in options if each is not NoneType), NoneType in options


def shape_of(name: str, hint: object) -> Shape | None:
    """None if the annotation is that of a scalar."""
    hint, optional = without_none(hint)
    example = 'as in Float[Tensor, "rows width"]'
    require(hint is not torch.Tensor, f"annotate {name} with its dtype and its shape, {example}")
    if typing.get_origin(hint) is Annotated:
        _, kind, dims = typing.get_args(hint)
    elif hasattr(hint, "dim_str"):
        kind, dims = vars(hint)["dtype"].__name__, hint.dim_str
    else:
        return None
    require(kind in DTYPES, f"{name} is {kind}, and an op's tensors are {', '.join(DTYPES)}")
    # jaxtyping writes a scalar in braces, and lets a name document a size, as in rgb=3.
    plain = (dim.rpartition("=")[2].replace("{", "").replace("}", "") for dim in dims.split())
    return Shape(DTYPES[kind], tuple(plain), optional)
