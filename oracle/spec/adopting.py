"""Reads a caller's own call of a defined op, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.caller import match_results
from oracle.core.case import require
from oracle.core.compare import same_bits
from oracle.core.expectations import Outputs
from oracle.core.formats import bits
from oracle.declare import DTYPES, dtype_name
from oracle.spec.case import Tensors
from oracle.spec.shapes import Shape, Sizes, names_in, size_of
from oracle.spec.signature import MAX_SIZE

if TYPE_CHECKING:
    from oracle.spec.op import DefinedOp


def inputs_of(op: DefinedOp, arguments: Mapping[str, object]) -> Tensors:
    """The sizes come from the tensors' shapes, and the dtype from the first that has the case's."""
    signature, arguments = op.signature, op.adopted(arguments)
    tensors = {
        name: _tensor(op, arguments, name)
        for name, shape in signature.tensors.items()
        if name in arguments or not shape.optional
    }
    dtype = _dtype(op, tensors, arguments)
    known = {name: arguments[name] for name in signature.size_names if name in arguments}
    sizes = _sizes(signature.tensors, tensors, {x: int(_number(y)) for x, y in known.items()})
    for name, axis in signature.axes.items():
        sizes = _unseen_sizes(op, name, axis.of.split(), sizes) | sizes
    for name in signature.size_names:
        require(name in sizes, f"{op.name} needs the size `{name}`")
    values: dict[str, object] = {
        name: tuple(sizes[each] for each in axis.of.split()) if axis.of else sizes[name]
        for name, axis in signature.axes.items()
    }
    for name, scalar in signature.scalars.items():
        built_in = name in op.options.own or len(scalar.values) == 1 or not scalar.required
        told = name in arguments or built_in or None in scalar.values
        require(told, f"{op.name} needs the scalar `{name}`")
        usual = op.usual(name) if built_in else None
        values[name] = _number(arguments[name]) if name in arguments else usual
    given = tuple(name for name in tensors if signature.tensors[name].optional)
    case = op.case_type.of(dtype, values).but(given=given)
    others = {x: y.dtype for x, y in tensors.items() if x in op.retypable}
    case = case.but(
        other_dtypes={x: dtype_name(y) for x, y in others.items() if y != case.dtype_of(x)}
    )
    op.case_type.from_json(case.to_json())  # which also checks the type of each scalar
    for name, below in signature.indices.items():
        if name in tensors:
            limit, index = size_of(below.limit, sizes), tensors[name]
            require(((index >= 0) & (index < limit)).all(), f"{name} must lie in [0, {limit})")
            distinct = not below.distinct or len(index.unique()) == index.numel()
            require(distinct, f"{name} must be distinct")
    return Tensors(case, tensors)


def outputs_of(
    op: DefinedOp, inputs: Tensors, arguments: Mapping[str, object], returned: object
) -> Outputs:
    """Of a pool, the slots in use. The others must be as they were."""
    outputs = match_results(returned, op.results(inputs), {})
    given = {name: x for name in inputs.tensors if isinstance(x := arguments.get(name), Tensor)}
    for result in outputs.values():
        for name, tensor in given.items():
            shared = result.numel() and result.data_ptr() == tensor.data_ptr()
            require(not shared, f"pass a clone of {name} from before the call")
    outputs = {name: tensor.cpu() for name, tensor in outputs.items()}
    for name in outputs.keys() & op.signature.pools.keys():
        used, undone = op.used_slots(name, inputs), outputs[name].clone()
        bits(undone)[used] = bits(inputs.tensors[name])[used]
        same_bits(name, undone, inputs.tensors[name])
        outputs[name] = bits(outputs[name])[used].view(undone.dtype)
    return outputs


def _tensor(op: DefinedOp, arguments: Mapping[str, object], name: str) -> Tensor:
    """A tensor without axes may come as a number."""
    shape, value = op.signature.tensors[name], arguments.get(name)
    if not shape.dims and isinstance(value, Real):
        return torch.tensor(value, dtype=shape.dtype("float32"))
    return op.given(arguments, name, len(shape.dims)).cpu()


def _unseen_sizes(op: DefinedOp, name: str, together: list[str], sizes: Sizes) -> dict[str, int]:
    """Sizes that no tensor shows: the only one listed, or that of an axis drawn with it."""
    listed = op.declared_sizes(name) or op.signature.axes[name].values
    if not together:
        return {name: listed[0]} if len(listed) == 1 and isinstance(listed[0], int) else {}
    seen = [sizes[each] for each in together if each in sizes]
    used = {axis for shape in op.signature.results.values() for axis in shape.axes}
    return {each: seen[0] for each in together if seen and each not in used}


def _number(value: object) -> float:
    return value.item() if hasattr(value, "item") else value  # type: ignore[return-value]


def _dtype(op: DefinedOp, tensors: Outputs, arguments: Mapping[str, object]) -> str:
    """The case's dtype. A tensor in another dtype than its annotation says is an error."""
    shapes = op.signature.tensors
    found = [x.dtype for name, x in tensors.items() if shapes[name].dtype_name is None]
    if not found and all(x.dtype_name for x in op.signature.results.values()):
        found = [op.axes()["dtype"][0]]
    require(found or "dtype" in arguments, "pass the dtype= of the result")
    dtype = dtype_name(found[0] if found else arguments["dtype"])
    first = next((name for name in tensors if shapes[name].dtype_name is None), "the result")
    require(dtype in DTYPES, f"{first} is {dtype}; {op.name} is checked in {', '.join(DTYPES)}")
    for name, tensor in tensors.items():
        has, wanted = dtype_name(tensor.dtype), shapes[name].dtype_name or dtype
        # Weights, residuals and gates are often kept in another dtype. JAX has no int64 by default.
        weights = has in DTYPES and name in op.weight_names
        wide = has == "float32" and not shapes[name].dtype_name
        wide &= tensor.dim() < 2 or name in ("residual", "gate")
        fits = has == wanted or weights or wide or {has, wanted} == {"int32", "int64"}
        like = "" if shapes[name].dtype_name else f", as {first} is"
        require(fits, f"{name} is {has}, and should be {wanted}{like}")
    return dtype


def _sizes(
    shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor], sizes: dict[str, int]
) -> dict[str, int]:
    """Plain axes first. An expression then gives the one axis in it that is still unknown."""
    pairs = [pair for x in tensors for pair in zip(shapes[x].dims, tensors[x].shape, strict=True)]
    for dim, size in sorted(pairs, key=lambda pair: (not pair[0].isidentifier(), len(pair[0]))):
        unknown = [name for name in names_in(dim) if name not in sizes]
        if len(unknown) == 1:
            sizes[unknown[0]] = size if dim == unknown[0] else _solve(dim, unknown[0], size, sizes)
    for name, tensor in tensors.items():
        dims = " ".join(shapes[name].dims)
        wanted = list(shapes[name].at(sizes)) if set(shapes[name].axes) <= sizes.keys() else None
        complaint = f'{name} has the shape {list(tensor.shape)}, but "{dims}"'
        require(wanted is not None, f"{complaint} does not tell each size; pass them by name")
        require(wanted == list(tensor.shape), f"{complaint} is {wanted} in this call")
    return sizes


def _solve(dim: str, name: str, size: int, sizes: Mapping[str, int]) -> int:
    counts = range(1, MAX_SIZE)
    return 1 + bisect.bisect_left(counts, size, key=lambda n: size_of(dim, {**sizes, name: n}))
