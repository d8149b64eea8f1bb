"""Follows a reference through torch, one operator at a time, and keeps it in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oracle.core.case import require
from oracle.core.formats import limits
from oracle.runtimes.dispatch import DispatchMode, Operator, decomposed
from oracle.spec.formulas import FORMULAS
from oracle.spec.reference import Overflow

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]


class Kind(Enum):
    MOVES = auto()  # it copies, selects or compares values, and so adds no error
    COMPUTES = auto()
    ADDS_UP = auto()
    COMPOSITE = auto()


_MOVING = """
    _local_scalar_dense _to_copy _unique2 _unsafe_index _unsafe_view abs all amax amin aminmax any
    arange argmax argmin bincount bucketize cat ceil clamp clamp_max clamp_min clone
    constant_pad_nd copy copysign cummax cummin diag_embed embedding empty empty_like empty_strided
    equal eye fill flip floor fmax fmin full full_like gather hardtanh index index_copy index_fill
    index_put index_select isin kthvalue lift_fresh masked_fill masked_scatter masked_select max
    maximum median min minimum nan_to_num neg new_empty new_full new_ones new_zeros nonzero ones
    ones_like relu repeat repeat_interleave roll round scalar_tensor scatter searchsorted
    select_scatter sgn sign slice_scatter sort stack topk tril triu trunc unique_consecutive where
    zero zeros zeros_like
"""
_ADDING = "avg_pool2d bmm convolution cumsum dot index_add mean mm mv scatter_add sum"
_KINDS = {
    **dict.fromkeys(_MOVING.split(), Kind.MOVES),
    **dict.fromkeys(_ADDING.split(), Kind.ADDS_UP),
    **dict.fromkeys(("linspace", "floor_divide", "cumprod", "prod"), Kind.COMPUTES),
}
_REDUCTIONS = {"amax": Kind.MOVES, "amin": Kind.MOVES, "prod": Kind.COMPUTES}
SELECTIONS = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "cummax")
_THRESHOLDS = ("gt", "ge", "lt", "le", "eq", "ne", "round", "floor", "ceil", "trunc", "sign")
_DECIDING = {*SELECTIONS, *_THRESHOLDS, "_to_copy"}
_LEAVING_TORCH = ("item", "tolist", "numpy", "__array__", "__float__", "__dlpack__", "data_ptr")


@functools.cache
def name_of(operator: Operator) -> str:
    """The same for the form that works in place."""
    return operator.overloadpacket.__name__.removesuffix("_")


def kind_of(operator: Operator, args: Arguments, kwargs: Keywords) -> Kind:
    name = name_of(operator)
    if name == "index_put" and (args[3:] or [kwargs.get("accumulate")])[0]:
        return Kind.ADDS_UP
    if name in ("scatter", "scatter_reduce", "index_reduce") and (args[4:] or "reduce" in kwargs):
        return _REDUCTIONS.get(kwargs.get("reduce") or args[4], Kind.ADDS_UP)
    return _kind(operator)


@functools.cache
def _kind(operator: Operator) -> Kind:
    name = name_of(operator)
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return Kind.MOVES
    if name in _KINDS or operator.overloadpacket in FORMULAS:
        return _KINDS.get(name, Kind.COMPOSITE)
    return Kind.COMPUTES if torch.Tag.pointwise in operator.tags else Kind.COMPOSITE


def decision(operator: Operator, args: Arguments, found: object) -> Tensor | None:
    """The part of a step's result that jumps when a rounding moves a value across a threshold."""
    name, last = name_of(operator), found[-1] if isinstance(found, tuple) else found
    if name not in _DECIDING or not isinstance(last, Tensor) or not any(map(is_float, args)):
        return None
    selects = name in SELECTIONS and not last.is_floating_point()
    narrows = name == "_to_copy" and last.dtype != torch.float64
    return last if selects or narrows or name in _THRESHOLDS else None


@functools.cache
def _is_random(operator: Operator) -> bool:
    """Attention has the tag for its dropout."""
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@functools.cache
def in_place(operator: Operator) -> bool:
    return operator.overloadpacket.__name__.endswith("_")


class Following(DispatchMode):
    """Breaks composite operators into steps, and hands each step to `step`.

    A cast to float32 is undone, since the reference is exact. A cast to a narrower format is a
    part of the op, so it rounds, and then its result is held in float64 too.
    """

    def dispatch(self, operator: Operator, args: Arguments, kwargs: Keywords) -> object:
        kind = kind_of(operator, args, kwargs)
        if kind is Kind.COMPOSITE:
            with self:
                formula = FORMULAS.get(operator.overloadpacket)
                found = formula(*args, **kwargs) if formula else decomposed(operator, args, kwargs)
            if found is not NotImplemented:
                return found
            floats = any(map(is_float, _flat(args)))
            found, kind = self.unknown(operator, floats, args, kwargs), Kind.MOVES
        elif operator.is_view and name_of(operator) != "lift_fresh":
            return self.step(operator, kind, args, kwargs)
        else:
            if kwargs.get("dtype") == torch.float32:
                kwargs = {**kwargs, "dtype": torch.float64}
            kept = args[: in_place(operator)]
            found = self.step(operator, kind, [*kept, *map(_wide, args[len(kept) :])], kwargs)
        return found if in_place(operator) else _wide(found)

    def step(self, operator: Operator, kind: Kind, args: Arguments, kwargs: Keywords) -> Any:
        return operator(*args, **kwargs)

    def unknown(self, operator: Operator, floats: bool, args: Arguments, kwargs: Keywords) -> Any:
        return operator(*args, **kwargs)


class Watching(Following):
    """The exact run. It refuses what a reference may not do, and notes the size of each step."""

    def __init__(self, inputs: Mapping[str, object], largest_sum: float, judged: bool) -> None:
        """`judged` says that the judge will come from this function, and so must follow it."""
        super().__init__()
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.numel()}
        self._inputs = {x.untyped_storage().data_ptr(): name for name, x in tensors.items()}
        self._largest_sum = largest_sum
        self._judged = judged
        self.elements: list[float] = []
        self.decisions: list[Tensor] = []

    def dispatch(self, operator: Operator, args: Arguments, kwargs: Keywords) -> object:
        for target in (args[0] if in_place(operator) else None, kwargs.get("out")):
            if isinstance(target, Tensor) and torch.Tag.inplace_view not in operator.tags:
                name = self._inputs.get(target.untyped_storage().data_ptr())
                require(not name, f"it changes its input {name}; work on a clone")
        require(not _is_random(operator), "it draws random numbers; make them an argument")
        if self._judged and operator is torch.ops.aten.view.dtype and is_float(args[0]):
            require(args[1] == args[0].dtype, _cannot_follow("the bits of a float"))
        return super().dispatch(operator, args, kwargs)

    def step(self, operator: Operator, kind: Kind, args: Arguments, kwargs: Keywords) -> Any:
        found = operator(*args, **kwargs)
        if self._judged and (decided := decision(operator, args, found)) is not None:
            self.decisions.append(decided.clone())
        if name_of(operator) in ("sort", "topk"):
            self.elements.append(4 * args[0].numel())
        elif isinstance(found, Tensor) and not operator.is_view:
            depth = args[0].shape[-1] if name_of(operator) in ("mm", "bmm") else 0
            read = [x.numel() for x in args if is_float(x)] if kind is Kind.ADDS_UP else []
            self.elements += [found.numel(), found.numel() * depth / 64, *read]
            if kind is not Kind.MOVES and is_float(found) and found.numel():
                self._check_range(operator, kind, args, found)
        return found

    def unknown(self, operator: Operator, floats: bool, args: Arguments, kwargs: Keywords) -> Any:
        require(not (floats and self._judged), _cannot_follow(str(operator.overloadpacket)))
        return operator(*args, **kwargs)

    def _check_range(self, operator: Operator, kind: Kind, args: Arguments, y: Tensor) -> None:
        most = self._largest_sum if kind is Kind.ADDS_UP else limits(torch.float32)[1]
        if name_of(operator) == "mean":  # a kernel holds the sum
            most /= args[0].numel() / y.numel()
        if abs(y.double().numpy()).max() <= most:
            return
        # An infinity is a mask's, or a division by 0, unless even float64 has overflowed.
        beyond = y.abs() > most
        if name_of(operator) in ("exp", "exp2", "expm1", "sinh", "cosh") and not in_place(operator):
            beyond &= args[0].isfinite()
        else:
            beyond &= y.isfinite()
        if beyond.any():
            raise Overflow


class StayingInTorch(TorchFunctionMode):
    """Refuses to hand floating-point values to Python or NumPy, where no rounding is seen."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if (name := getattr(func, "__name__", "")) in _LEAVING_TORCH and is_float(args[0]):
            require(False, _cannot_follow(f"values that leave torch ({name.strip('_')})"))
        return func(*args, **(kwargs or {}))


def _cannot_follow(what: str) -> str:
    return f"the judge cannot follow {what}. Spell it out in plain torch, or give the op a bound"


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        narrow = value.dtype != torch.float64 and value.is_floating_point()
        return value.double() if narrow else value
    return type(value)(map(_wide, value)) if type(value) in (list, tuple) else value


def _flat(args: Arguments) -> Iterable[object]:
    return (item for each in args for item in (each if type(each) in (list, tuple) else [each]))
