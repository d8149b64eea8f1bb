"""Builds a case's tensors: from the common probes, and then by the op's own pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.expectations import Outputs
from oracle.core.formats import bits, limits, saturate
from oracle.core.paged.pool import garbage
from oracle.core.stream import Stream
from oracle.declare import choose, parameters
from oracle.spec import probes
from oracle.spec.case import DefinedCase
from oracle.spec.reference import Named, blamed_on_author, call, located, widened
from oracle.spec.shapes import size_of


def build(case: DefinedCase, scalars: Named, drawn: list[str] | None = None) -> dict[str, Tensor]:
    """An op's probe comes first, then its preparations, and last the case's hazards.

    `drawn` is given the name of each tensor that began with the common probes.
    """
    definition, shapes = case.definition, case.definition.signature.tensors
    present = [name for name, shape in shapes.items() if not shape.optional or name in case.given]
    pieces = [definition.probes[case.probe]] if case.probe in definition.probes else []
    pieces += [*definition.preparations, *(definition.hazards[x].change for x in case.hazards)]
    tensors: dict[str, Tensor] = {}
    drawn = [] if drawn is None else drawn

    def tensor(name: str) -> Tensor | None:
        if name in present and name not in tensors:
            tensors[name] = _drawn(case, name)
            drawn.append(name)
        return tensors.get(name)

    for piece in pieces:
        named = {name: widened(tensor(name)) for name in parameters(piece) if name in shapes}
        extras = {"case": case, "random": Stream(case.seed, piece.__name__)}
        with blamed_on_author(f"{piece.__name__}, of the op {definition.name}"):
            given = call(piece, {**extras, **case.sizes, **scalars, **named})
            tensors |= _replacements(case, piece, given)
    built = {x: stored(y, case.dtype_of(x)) for x in present if (y := tensor(x)) is not None}
    return filled(case, built, unused_parts(case, scalars, built))


def unused_parts(case: DefinedCase, scalars: Named, tensors: Outputs) -> dict[str, Tensor]:
    """Of each tensor that has one, the part that no result may depend on, as a mask."""
    definition, shapes = case.definition, case.definition.signature.tensors
    found = {}
    for piece in definition.unused_parts:
        named = {name: widened(tensors.get(name)) for name in parameters(piece) if name in shapes}
        with blamed_on_author(f"{piece.__name__}, of the op {definition.name}"):
            for name, mask in call(piece, {"case": case, **scalars, **named}).items():
                if choose("tensor", name, shapes) in tensors:
                    trailing = [None] * (tensors[name].dim() - mask.dim())
                    found[name] = mask.bool()[(..., *trailing)].expand(tensors[name].shape)
    return found


def filled(case: DefinedCase, tensors: Outputs, masks: Outputs) -> dict[str, Tensor]:
    """The tensors, with the case's garbage under these masks."""
    found = dict(tensors)
    for name, mask in masks.items():
        x = tensors[name]
        junk = 0 if case.unused == "zero" else int(bits(garbage(case.unused, x.dtype)))
        found[name] = bits(x).masked_fill(mask, junk).view(x.dtype)
    return found


def _drawn(case: DefinedCase, name: str) -> Tensor:
    signature, sizes, stream = case.definition.signature, case.sizes, Stream(case.seed, name)
    shape, dtype = signature.tensors[name].at(sizes), signature.tensors[name].dtype(case.dtype)
    dims = shape or (1,)
    if name == signature.ragged.name:
        found = case.offsets()
    elif below := signature.indices.get(name):
        limit = min(size_of(below.limit, sizes), int(limits(dtype)[1]) + 1)
        distinct = stream.permutation(limit)[: math.prod(dims)] if below.distinct else None
        found = probes.indices(stream, limit, *dims) if distinct is None else distinct
    elif dtype == torch.bool:
        found = probes.flags(stream, *dims)
    elif not dtype.is_floating_point:
        found = probes.whole_numbers(stream, dtype, *dims)
    else:
        recipe = case.but(probe="normal", exponents=(0, 0)) if name in case.plain else case
        found = recipe.rows_of(name, *dims, dtype=dtype)
    return found.to(dtype).reshape(shape)


def _replacements(
    case: DefinedCase, piece: Callable[..., object], given: object
) -> dict[str, Tensor]:
    where, shapes = located(piece, last=True), case.definition.signature.tensors
    require(isinstance(given, Mapping), f"it should return a dict of tensors by name{where}")
    assert isinstance(given, Mapping)
    found = {}
    for name, value in given.items():
        shape = shapes[choose("tensor", name, shapes)]
        wanted = shape.at(case.sizes)
        fits = isinstance(value, Tensor) and value.shape == wanted
        require(fits, f"its {name} should be a tensor of the shape {list(wanted)}{where}")
        # Only a piece that says so gives a tensor more digits than its usual dtype has.
        own = value.dtype == case.dtype_of(name)
        found[name] = stored(value, value.dtype if own else shape.dtype(case.dtype))
    return found


def stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of a dtype. Infinities stay, since a mask may need them."""
    if values.dtype == dtype or not (dtype.is_floating_point and values.is_floating_point()):
        return values.to(dtype).contiguous()
    values = values.float() if values.itemsize == 2 else values  # which cannot hold every limit
    if dtype.itemsize == 1:
        return saturate(values, dtype).contiguous()
    return torch.where(values.isinf(), values.to(dtype), saturate(values, dtype)).contiguous()
