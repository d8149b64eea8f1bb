"""`recurrence`: `oracle.op` for an op with a state, which is written for one sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable

from oracle.ops.state.op import StateOp
from oracle.spec.definition import Definition, P, Piece


class Recurrence(Definition):
    """The reference, the bound and the mistakes see one sequence, and one slot as `state`.

    `ordinary` and the probes make the tensors of a whole batch, with a state for each of its
    `seqs`. They name no tensor.
    """

    base: type[StateOp]

    def __init__(self, reference: Piece, /, **keywords: object) -> None:
        super().__init__(reference, **keywords)
        self.base = StateOp
        self.exact_probes: list[str] = []
        tensors = self.signature.tensors
        self.rows = [name for name, shape in tensors.items() if shape.dims[0] == "tokens"]

    def ordinary(self, function: P) -> P:
        """Every tensor, for the common probes. It also gives those that a probe leaves out."""
        self.ordinary_values: Piece = self._checked(function, "random", "seqs")
        return function

    def probe(self, function: P) -> P:
        self.probes[function.__name__] = self._checked(function, "random", "seqs")
        return function

    def exact(self, function: P) -> P:
        """A probe on which no rounding matters. Such probes carry the long cases."""
        self.exact_probes.append(function.__name__)
        return self.probe(function)

    def bound(self, function: P) -> P:
        """The greatest errors of `out` and `state` before they are stored, or None for none.

        It may also name `exact`, `precision` and `earlier`: the batch's last rows before these.
        """
        self.derived_bound = self._checked(function, "exact", "precision", "earlier")
        return function


def recurrence(**keywords: object) -> Callable[[Piece], Recurrence]:
    return functools.partial(Recurrence, **keywords)
