"""What a signature tells of its tensors: which are weights, and which grow with the batch."""

from __future__ import annotations

from oracle.core.views import Activation
from oracle.declare import DTYPES
from oracle.spec.shapes import Shape, Sizes, names_in
from oracle.spec.signature import Signature


def retypable(signature: Signature) -> dict[str, str]:
    """The tensors that could be in any of the usual dtypes, each with its own."""
    usual = {name: shape.dtype_name or "auto" for name, shape in signature.tensors.items()}
    return {name: dtype for name, dtype in usual.items() if dtype in ("auto", *DTYPES)}


def weights(signature: Signature) -> list[str]:
    """Those in the case's dtype that are only read, and have no axis that counts rows."""
    first = next(iter(signature.tensors.values()), Shape(None, ()))
    rows = {*_row_axes(signature), *first.axes[:1], signature.ragged.seqs}
    return [
        name
        for name, shape in signature.tensors.items()
        if shape.dtype_name is None and rows.isdisjoint(shape.axes)
        if name not in signature.results and name not in signature.pools
    ]


def large(signature: Signature) -> dict[str, Shape]:
    """The tensors that may pass 2^31 elements. A statistic or a scale of another one does not."""
    shapes = {**signature.results, **signature.tensors}
    data = {
        name: shape
        for name, shape in shapes.items()
        if len(shape.dims) > 1 and (shape.floating or shape.dtype_name in ("int8", "uint8"))
    }
    return {
        name: shape
        for name, shape in data.items()
        if name not in signature.pools and "//" not in "".join(shape.dims)
        if len(shape.dims) > 2 or _row_axes(signature).intersection(names_in(shape.dims[0]))
        if not any(_is_a_statistic(shape, other) for other in data.values())
    }


def activation(signature: Signature, name: str, shape: Shape, sizes: Sizes) -> Activation:
    """A first axis with a list of sizes, or that indices choose from, counts blocks."""
    first, indexed = shape.dims[0], {each.limit for each in signature.indices.values()}
    blocks = len(shape.dims) > 2 and (first in indexed or first not in signature.free_axes)
    return Activation(shape.at(sizes), name not in signature.tensors, blocks)


def batch_axis(signature: Signature) -> str | None:
    """An axis along which a call can be repeated any number of times."""
    indexed = {axis for each in signature.indices.values() for axis in names_in(each.limit)}
    shapes = [*signature.tensors.values(), *signature.results.values()]
    for name, axis in signature.axes.items():
        free = axis.batch and not axis.most and name not in (*indexed, *signature.parameters)
        plain = all(shape.axes.count(name) == shape.dims.count(name) < 2 for shape in shapes)
        everywhere = all(name in shape.dims for shape in signature.results.values())
        if free and plain and everywhere and not (signature.pools or signature.ragged.name):
            return name
    return None


def _row_axes(signature: Signature) -> set[str]:
    return {*next(iter(signature.results.values())).axes[:1], signature.ragged.rows}


def _is_a_statistic(shape: Shape, of: Shape) -> bool:
    """As an LSE is of an output: it has that one's axes, but not the last."""
    return {*shape.axes} <= {*of.axes} - {*names_in(of.dims[-1])}
