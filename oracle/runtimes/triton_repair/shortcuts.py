"""Fast paths past Triton's front end, where an interpreted kernel spends most of its time.

Each one covers only cases whose result type is plain, and leaves all others to Triton.
"""

from collections.abc import Callable, Iterable

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from oracle.runtimes.triton_repair.arithmetic import Handle, Patches

_DTYPES = {
    np.dtype(bool): tl.int1,
    np.dtype(np.int32): tl.int32,
    np.dtype(np.int64): tl.int64,
    np.dtype(np.float32): tl.float32,
}
_INTEGERS = {(a, b) for a in ("int32", "int64") for b in ("int32", "int64", "int")}
_INTEGERS |= {(b, a) for a, b in _INTEGERS}
_FLOATS = {("fp32", "fp32"), ("fp32", "float"), ("float", "fp32")}
_NUMBERS, _BITS = _INTEGERS | _FLOATS, _INTEGERS | {("int1", "int1")}

# For these pairs of operands ("int" and "float" are Python's), NumPy promotes as Triton does.
OPERATORS: dict[str, tuple[Callable[..., np.ndarray], set[tuple[str, str]]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "truediv": (np.divide, _FLOATS),
    "floordiv": (lambda a, b: (a - np.fmod(a, b)) // b, _INTEGERS),  # rounds towards zero
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, _BITS),
    "or": (np.bitwise_or, _BITS),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
    "ne": (np.not_equal, _NUMBERS),
}
_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_fields: dict[tuple[str, tuple[int, ...]], dict[str, object]] = {}


def replacements(stock: Patches) -> Patches:
    """Faster forms of the methods in `stock`, and of the constructors of tensors and types."""
    methods = {f"__{name}__": (*OPERATORS[name], False) for name in OPERATORS}
    methods |= {f"__r{name}__": (*OPERATORS[name], True) for name in _REFLECTED}
    fast: Patches = {
        (tl.tensor, name): _operator(stock[tl.tensor, name], *how) for name, how in methods.items()
    }
    fast[tl.tensor, "__add__"] = _pointer_add(fast[tl.tensor, "__add__"])
    fast[tl.tensor, "__getitem__"] = _subscript(stock[tl.tensor, "__getitem__"])
    fast[tl.tensor, "__init__"] = _tensor_init(tl.tensor.__init__)
    fast[tl.block_type, "__init__"] = _block_type_init(tl.block_type.__init__)
    fast[TritonSemantic, "broadcast_impl_value"] = _broadcast_pair
    fast[TritonSemantic, "broadcast_impl_shape"] = _broadcast(TritonSemantic.broadcast_impl_shape)
    return fast


def _tensor(data: np.ndarray, dtype: tl.dtype, is_block: bool) -> tl.tensor:
    key = dtype.name, data.shape if is_block else ()
    if key not in _fields:
        kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        _fields[key] = vars(tl.tensor(None, kind))
    result = object.__new__(tl.tensor)
    vars(result).update(_fields[key], handle=Handle(data, dtype))
    return result


def _operand(value: tl.tensor | tl.constexpr) -> tuple[str, np.ndarray | float, bool]:
    """A value's kind, its data and whether it is a block. The kind is empty if it is not plain."""
    if type(value) is tl.tensor:
        return value.dtype.name, value.handle.data, bool(value.shape.values)
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is int and -(2**31) <= value < 2**31:
        return "int", value, False
    if type(value) is float and 2.0**-126 <= abs(value) <= 2.0**127:
        return "float", value, False
    return "", value, False


def _operator(
    stock: Callable[..., tl.tensor],
    compute: Callable[..., np.ndarray],
    pairs: set[tuple[str, str]],
    reflected: bool,
) -> Callable[..., tl.tensor]:
    def operator(self: tl.tensor, other: tl.tensor | tl.constexpr, **hints: object) -> tl.tensor:
        (kind, data, block), (other_kind, other_data, other_block) = _operand(self), _operand(other)
        if (kind, other_kind) not in pairs:
            return stock(self, other)
        result = compute(other_data, data) if reflected else compute(data, other_data)
        return _tensor(result, _DTYPES[result.dtype], block or other_block)

    return operator


def _pointer_add(stock: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    def add(self: tl.tensor, other: tl.tensor | tl.constexpr, **hints: object) -> tl.tensor:
        if type(self.dtype) is tl.pointer_type and not self.dtype.element_ty.is_ptr():
            (_, address, block), (kind, offset, other_block) = _operand(self), _operand(other)
            if kind in ("int32", "int64", "int") and isinstance(address, np.ndarray):
                width = max(1, self.dtype.element_ty.primitive_bitwidth // 8)
                step = np.multiply(offset, width, dtype=np.int64).view(np.uint64)
                return _tensor(address + step, self.dtype, block or other_block)
        return stock(self, other)

    return add


def _subscript(stock: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    column, row = (slice(None), None), (None, slice(None))

    def subscript(self: tl.tensor, index: object, **hints: object) -> tl.tensor:
        if len(self.shape.values) == 1 and type(index) is tuple and index in (column, row):
            return _tensor(self.handle.data[index], self.dtype, True)
        return stock(self, index)

    return subscript


def _stretched(value: tl.tensor, shape: tuple[int, ...]) -> tl.tensor:
    if value.shape.values and value.handle.data.shape == shape:
        return value
    data = np.empty(shape, value.handle.data.dtype)
    data[...] = value.handle.data
    return _tensor(data, value.dtype, True)


def _broadcast_pair(
    semantic: TritonSemantic, lhs: tl.tensor, rhs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if not (lhs.shape.values or rhs.shape.values):
        return lhs, rhs
    shape = np.broadcast(lhs.handle.data, rhs.handle.data).shape
    return _stretched(lhs, shape), _stretched(rhs, shape)


def _broadcast(stock: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    def broadcast(semantic: TritonSemantic, value: tl.tensor, shape: Iterable[int]) -> tl.tensor:
        sizes = tuple(map(int, shape))
        if sizes and len(value.shape.values) in (0, len(sizes)):
            return _stretched(value, sizes)
        return stock(semantic, value, shape)

    return broadcast


def _tensor_init(stock: Callable[..., None]) -> Callable[..., None]:
    known: dict[str, dict[str, object]] = {}

    def init(self: tl.tensor, handle: object, type: tl.dtype) -> None:
        if type.name not in known:
            stock(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    return init


def _block_type_init(stock: Callable[..., None]) -> Callable[..., None]:
    known: dict[tuple[object, ...], dict[str, object]] = {}

    def init(self: tl.block_type, element_ty: tl.dtype, shape: Iterable[int]) -> None:
        sizes = [getattr(size, "value", size) for size in shape]
        if not all(type(size) is int for size in sizes):
            return stock(self, element_ty, shape)
        key = element_ty.name, *sizes
        if key not in known:
            stock(self, element_ty, shape)
            known[key] = dict(vars(self))
        return vars(self).update(known[key])

    return init
