"""In a worker: large inputs of a defined op that repeat a block, so that judging them is cheap.

Along an axis whose entries do not affect each other, the right results then repeat too. The
reference runs on the block alone, and every block of the kernel's results is judged against it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.caller import differing
from oracle.core.compare import Score
from oracle.core.expectations import Expectations, Outputs, judge
from oracle.core.formats import bits
from oracle.core.violation import Violation
from oracle.declare import UsageError
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.op import DefinedOp
from oracle.spec.shapes import Shape, names_in

# Primes, so that an index which is off by a tile or has wrapped reaches other values.
_PERIODS = (4093, 1021, 509, 251, 127, 61, 31, 13, 7)
_BLOCK_COST = 2**24  # in elements that the reference makes: a tenth of a second
MOST_COST = 2**28  # the judge may run the reference 64 times


@dataclass(frozen=True)
class Repeated(Tensors[DefinedCase]):
    block: DefinedCase
    expectations: Expectations  # of the block


def block_of(op: DefinedOp, case: DefinedCase) -> DefinedCase:
    """The case, shortened along its independent axes until its reference is cheap."""
    for period in _PERIODS:
        for axis, length in sorted(case.sizes.items(), key=lambda item: -item[1]):
            if op._cost(case.sizes) <= _BLOCK_COST:
                return case
            shorter = length > period and axis in op.signature.axes
            if shorter and op._valid(block := case.having(**{axis: period})) == block:
                case = block if _independent(op, case, axis) else case
    return case


def build(op: DefinedOp, case: DefinedCase) -> Repeated:
    block = op.build(block_of(op, case))
    tensors = _resized(block.tensors, op.signature.tensors, block.case, case)
    return Repeated(case, tensors, block.case, op.expectations(block))


def judged(op: DefinedOp, inputs: Repeated, outputs: Outputs) -> Score:
    """A block with the very bits of the last one that was judged needs no second look."""
    periods = _changed(inputs.case, inputs.block)
    score, accepted = Score(), None
    for starts, block in _blocks(outputs, op.signature.results, inputs.case, periods):
        if accepted is None or differing(block, accepted):
            try:
                score, accepted = score | judge(inputs.expectations, block), block
            except Violation as violation:
                if starts:
                    violation.facts += f" Its indices count from {' and '.join(starts)}."
                raise
    return score


def _blocks(
    outputs: Outputs, shapes: Mapping[str, Shape], case: DefinedCase, periods: dict[str, int]
) -> Iterator[tuple[list[str], Outputs]]:
    """Each with where it starts. The last is filled up from the one before it."""
    if not periods:
        yield [], outputs
        return
    (axis, period), *others = periods.items()
    for start in range(0, length := case.sizes[axis], period):
        places = torch.arange(start, start + period)
        block = _taken(outputs, shapes, axis, places - period * (places >= length))
        for starts, each in _blocks(block, shapes, case, dict(others)):
            yield [f"{axis} {start:,}"] * bool(start) + starts, each


def _independent(op: DefinedOp, case: DefinedCase, axis: str) -> bool:
    """Whether every result has the axis, and its entries follow from the inputs' same entries."""
    signature = op.signature
    shapes = [*signature.tensors.values(), *signature.results.values()]
    used = [[dim for dim in shape.dims if axis in names_in(dim)] for shape in shapes]
    # Indices that repeat would reach less memory than real ones do.
    indexed = [x for name in signature.indices for x in signature.tensors[name].axes]
    indexed += [x for below in signature.indices.values() for x in names_in(below.limit)]
    if (
        any(dims not in ([], [axis]) for dims in used)
        or any(axis not in shape.dims for shape in signature.results.values())
        or axis in indexed
    ):
        return False
    return _repeats(op, axis, 1) and _repeats(op, axis, case.sizes[axis])


@functools.cache
def _repeats(op: DefinedOp, axis: str, length: int) -> bool:
    """Whether a small case, cut or repeated to this length, has its results cut or repeated."""
    drawn = op._small_case()
    usual = drawn.having(**{name: op.usual(name) for name in drawn.scalars})
    small = op.build(op._valid(usual) or drawn)
    case, signature = small.case.having(**{axis: length}), op.signature
    try:
        inputs = Tensors(case, _resized(small.tensors, signature.tensors, small.case, case))
        found = op.evaluate(inputs).results
    except UsageError:
        return False
    expected = _resized(op.evaluate(small).results, signature.results, small.case, case)
    return bool(found) and all(
        torch.allclose(x.double(), expected[name].double(), 1e-10, 1e-13, equal_nan=True)
        for name, x in found.items()
    )


def _changed(old: DefinedCase, new: DefinedCase) -> dict[str, int]:
    return {axis: size for axis, size in new.sizes.items() if size != old.sizes[axis]}


def _resized(
    tensors: Outputs, shapes: Mapping[str, Shape], old: DefinedCase, new: DefinedCase
) -> dict[str, Tensor]:
    for axis, size in _changed(old, new).items():
        tensors = _taken(tensors, shapes, axis, torch.arange(size) % old.sizes[axis])
    return dict(tensors)


def _taken(tensors: Outputs, shapes: Mapping[str, Shape], axis: str, places: Tensor) -> Outputs:
    """Those entries of each tensor that has the axis."""
    return {
        name: bits(x).index_select(shapes[name].dims.index(axis), places).view(x.dtype)
        if axis in shapes[name].dims
        else x
        for name, x in tensors.items()
        if name in shapes
    }
