"""Rows that start off a 16-byte boundary, though their width is a multiple of 16 bytes.

A slice of a fused projection has them if an odd width comes before it. Taking them is a trait.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from oracle.core import views
from oracle.core.case import Case

if TYPE_CHECKING:
    from oracle.core.op import Op

C = TypeVar("C", bound=Case)

_MEASURED = 2  # cases, of which each variant is run. On a GPU any of those may be compiled anew.


def variants(op: Op, case: C) -> list[C]:
    """The case with one argument out of line: its first row, or else the rows after that."""
    activations = op.named_activations(case)
    weights = [name for name in op.weight_names if op.kernel.names(name) and op.has(case, name)]
    choices = [(group, "shifted") for group in views.in_pairs([*activations, *weights])]
    strided = [name for name, each in activations.items() if not each.contiguous]
    if "dense_inputs" not in op.waived:
        choices += [(group, "staggered") for group in views.in_pairs(strided)]
    return [case.but(views=case.views | dict.fromkeys(names, view)) for names, view in choices]


def measuring(op: Op, cases: Iterable[C]) -> Iterator[tuple[C, C]]:
    """Variants of the first few of these cases that have aligned rows, each with its control."""

    def telling(case: C) -> bool:
        shapes = [each.shape for each in op.named_activations(case).values()]
        aligned = all(shape[0] > 1 and shape[-1] % 8 == 0 for shape in shapes)
        return bool(shapes) and aligned and not case.huge and not op.refusal(case)

    if not op.many_rows or "aligned_rows" in op.waived:  # it has no rows, or they are copied
        return
    dense = (case.but(views={}) for case in cases)
    for case in itertools.islice(filter(telling, dense), _MEASURED):
        yield from ((other, case) for other in variants(op, case))
