"""A kernel as if it had declared something else: no waiver, or narrower arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from oracle.core import alignment
from oracle.core.case import Case
from oracle.core.formats import FORMATS, Precision
from oracle.core.op import Op
from oracle.declare import DTYPES, Kernel
from oracle.engine.worker import neighbours
from oracle.engine.worker.plan import Plan

_DRAWS = 600
_IN_EVERY_CASE = ("scratch_page_tail", "padded_table")  # they change no case, only its use


def lifted(kernel: Kernel, waiver: str) -> Kernel:
    """The kernel as if it did not assume this."""
    rest = tuple(each for each in kernel.options.assumes if each != waiver)
    promises = (*kernel.options.promises, *["alignment_safe"] * (waiver == "aligned_rows"))
    return replace(kernel, options=replace(kernel.options, assumes=rest, promises=promises))


def exposing(
    declared: Op, plan: Plan, waiver: str, avoid: set[str]
) -> list[tuple[Case, Case | None]]:
    """Cases of the lifted `plan` that only the waiver keeps from the kernel.

    Each comes with a control, if there is one: the same case without the hazard.
    """
    if waiver == "aligned_rows":
        early = (neighbours.stripped(plan.op, plan.case(n), avoid) for n in range(plan.total // 8))
        return list(alignment.measuring(plan.op, early))

    def pairs() -> Iterator[tuple[Case, Case | None]]:
        for index in list(plan.far)[:4] if waiver == "small_tensors" else range(_DRAWS):
            case = neighbours.stripped(
                plan.op, plan.case(index % plan.total, index // plan.total), avoid
            )
            if not plan.op.refusal(case) and (waiver in _IN_EVERY_CASE or declared.mismatch(case)):
                control = declared.drop_waived(case)
                yield case, None if declared.refusal(control) else control

    return list(itertools.islice(pairs(), min(max(plan.total // 12, 6), 32)))


def coarser_kernels(kernel: Kernel, dtype: str) -> Iterator[Kernel]:
    """Each with one stage of `numerics` rounded more coarsely, from the least change on."""
    if dtype not in DTYPES:
        return
    declared = Precision.of(dtype, kernel.options.numerics)
    formats = ("tf32", "float16", "bfloat16") if dtype == "float32" else (dtype,)
    for name, stage in itertools.product(formats, ("operands", "weights", "sums")):
        coarser = FORMATS[name].unit > getattr(declared, stage).unit
        if coarser and (name != "tf32" or stage == "operands"):
            numerics = {**kernel.options.numerics, stage: name}
            yield replace(kernel, options=replace(kernel.options, numerics=numerics))
