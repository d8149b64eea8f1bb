"""What an op tells of its tensors, so that some kinds of input can be drawn alike for every op.

docs/inputs.md describes those kinds. An op that tells nothing gets none of them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import Generic, TypeVar

from oracle.core.case import Case
from oracle.core.formats import Precision
from oracle.core.views import Activation
from oracle.declare import Kernel

C = TypeVar("C", bound=Case)

_MOST_REPEATED_ROWS = 2**20 + 2**17  # the longest batches of engines are about 2^20 tokens


class Roles(Generic[C]):
    """A base of `Op`."""

    kernel: Kernel
    # The arguments that `weight_dtypes` may name, each with its usual dtype.
    retypable: Mapping[str, str] = {}
    weight_names: Sequence[str] = ()  # those of them that a plain list is about
    written: Sequence[str] = ()  # those of them that are results too
    many_rows: Sequence[str | None] = ()  # the extremes that give its `activations` many rows
    repeatable = False  # whether it has `row_axes`

    def ignorable_scales(self) -> Sequence[str]:
        """The scales that the kernel names, of tensors that are not always quantised."""
        return ()

    def has(self, case: C, name: str) -> bool:
        """Whether the case gives this tensor, which may be optional."""
        return True

    def activations(self, case: C) -> Mapping[str, Activation]:
        """The arguments that an engine may let pass 2^31 elements, apart from pools."""
        return {}

    def named_activations(self, case: C) -> dict[str, Activation]:
        return {name: x for name, x in self.activations(case).items() if self.kernel.names(name)}

    def telling(self, rng: Random, case: C) -> C:
        """The case with values for which a misread row of any activation changes the result."""
        return case

    def row_axes(self, case: C) -> Mapping[str, int]:
        """If rows do not affect each other: the axis that counts them, in each tensor with one."""
        return {}

    def copies(self, case: C) -> int:
        """How many copies of its rows take the largest activation past `repeated_past`."""
        sizes = [math.prod(each.shape) for each in self.named_activations(case).values()]
        return case.repeated_past // max([1, *sizes]) + 2

    def most_copies(self, case: C) -> int:
        axes = self.row_axes(case) if self.repeatable else {}
        rows = [y.shape[axes[x]] for x, y in self.named_activations(case).items() if x in axes]
        return _MOST_REPEATED_ROWS // max(rows) if any(rows) else 0

    def repeated_metadata(self, values: Mapping[str, object], copies: int) -> Mapping[str, object]:
        """The arguments that change with the number of copies, and are not repeated themselves."""
        return {}

    def moderated(self, case: C, precision: Precision) -> C:
        """The case with values that a narrow `numerics` holds at every stage."""
        return case
