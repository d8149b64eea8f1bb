"""Reads a caller's own call of a defined op, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.caller import match_results
from oracle.core.case import require
from oracle.core.compare import same_bits
from oracle.core.expectations import Outputs
from oracle.core.formats import bits
from oracle.declare import DTYPES, dtype_name
from oracle.spec.case import Tensors
from oracle.spec.shapes import Shape, names_in, size_of
from oracle.spec.signature import MAX_SIZE

if TYPE_CHECKING:
    from oracle.spec.op import DefinedOp


def inputs_of(op: DefinedOp, arguments: Mapping[str, object]) -> Tensors:
    """The sizes come from the tensors' shapes, and the dtype from the first that has the case's."""
    signature = op.signature
    tensors = {
        name: op.given(arguments, name, len(shape.dims)).cpu()
        for name, shape in signature.tensors.items()
        if name in arguments or not shape.optional
    }
    known = {name: arguments[name] for name in signature.size_names if name in arguments}
    sizes = _sizes(signature.tensors, tensors, {x: int(_number(y)) for x, y in known.items()})
    for name in signature.size_names:
        require(name in sizes, f"{op.name} needs the size `{name}`")
    values: dict[str, object] = {
        name: tuple(sizes[each] for each in axis.of.split()) if axis.of else sizes[name]
        for name, axis in signature.axes.items()
    }
    for name, scalar in signature.scalars.items():
        required = scalar.required and None not in scalar.values
        require(name in arguments or not required, f"{op.name} needs the scalar `{name}`")
        usual = None if scalar.required else op.usual(name)
        values[name] = _number(arguments[name]) if name in arguments else usual
    given = tuple(name for name in tensors if signature.tensors[name].optional)
    case = op.case_type.of(_dtype(op, tensors, arguments), values).but(given=given)
    case.validate()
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
    given = {name: op.given(arguments, name) for name in inputs.tensors}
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


def _number(value: object) -> float:
    return value.item() if hasattr(value, "item") else value  # type: ignore[return-value]


def _dtype(op: DefinedOp, tensors: Outputs, arguments: Mapping[str, object]) -> str:
    shapes = op.signature.tensors
    found = [x.dtype for name, x in tensors.items() if shapes[name].dtype_name is None]
    if not found and all(x.dtype_name for x in op.signature.results.values()):
        return op.axes()["dtype"][0]
    require(found or "dtype" in arguments, "pass the dtype= of the result")
    name = dtype_name(found[0] if found else arguments["dtype"])
    require(name in DTYPES, f"{op.name} is checked in {', '.join(DTYPES)}, and not in {name}")
    return name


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
