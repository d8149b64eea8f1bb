"""The laws of a defined op: that of a batch axis, and those that its author adds."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.expectations import Outputs
from oracle.core.op import Law
from oracle.core.violation import Violation
from oracle.declare import choose
from oracle.spec import values
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.reference import as_returned, blamed_on_author, call, raised_at, widened
from oracle.spec.shapes import Shape

if TYPE_CHECKING:
    from oracle.spec.definition import Piece
    from oracle.spec.op import DefinedOp

_OWN_SHARE = 30  # of a hundred cases, at most, for all of an author's laws


def of(op: DefinedOp) -> list[Law]:
    own = op.definition.laws
    weight = max(min(_OWN_SHARE // max(len(own), 1), 5), 1)
    laws = [Law(name, functools.partial(_own, op, law), weight) for name, law in own.items()]
    for name, axis in op.signature.axes.items():
        if axis.batch and not op.signature.pools:
            check = functools.partial(_alone_against_batched, op, name)
            return [op.measuring("batch_invariant", "alone against batched", check), *laws]
    return laws


def _alone_against_batched(op: DefinedOp, axis: str, caller: Caller, case: DefinedCase) -> None:
    """The last entry of a batch alone gives the results that it gives in the batch."""

    def last(tensors: Outputs, shapes: dict[str, Shape]) -> dict[str, Tensor]:
        return {
            name: x.narrow(shapes[name].dims.index(axis), -1, 1) if axis in shapes[name].dims else x
            for name, x in tensors.items()
            if name in shapes
        }

    inputs, one = op.build(case), case.having(**{axis: 1})
    together = caller.call(inputs)
    if case.sizes[axis] > 1 and not op.refusal(one):
        shapes = op.signature.tensors | op.signature.results
        alone = caller.call(Tensors(one, last(inputs.tensors, shapes)))
        caller.agree("batch_invariant", alone, last(together, shapes))


def _own(op: DefinedOp, law: Piece, caller: Caller, case: DefinedCase) -> None:
    """Each call is judged as any other is. A failed assertion breaks the law."""
    inputs, signature = op.build(case), op.signature
    evidence: dict[str, object] = {}

    def call_kernel(**changes: object) -> object:
        for name in changes:
            choose("argument", name, [*signature.tensors, *case.scalars])
        tensors = {
            name: values.stored(value, case.dtype_of(name))
            for name, value in changes.items()
            if isinstance(value, Tensor)
        }
        scalars = {name: value for name, value in changes.items() if name not in tensors}
        changed = Tensors(case.having(**scalars), inputs.tensors | tensors)
        outputs = caller.call(changed)
        evidence.update(inputs=changed, outputs=outputs)
        return as_returned(signature, {name: widened(x) for name, x in outputs.items()})

    name = law.__name__.replace("_", " ")
    with blamed_on_author(f"the law {name!r}"):
        try:
            call(law, op.named(inputs) | {"call": call_kernel})
        except Violation:
            raise
        except AssertionError as error:
            words = next(iter(str(error).splitlines()), "an assertion failed")
            facts = f"The kernel breaks the law {name!r}: {words}{raised_at(error)}."
            violation = Violation("wrong value", facts, symptom=f"breaks {name}")
            violation.evidence |= evidence
            raise violation from None
