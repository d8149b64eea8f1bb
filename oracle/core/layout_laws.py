"""Calls that have the same sizes and differ in all else that a plan or a launch is made for.

A kernel that keeps those by shape is right on each of these calls alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.op import C, Config, Law, Op, takes
from oracle.core.results import OTHER_DTYPE, OTHER_LAYOUT

# For a dtype, one of the same width whose range is no narrower.
_TWINS = {"float16": "bfloat16", "int8": "float8_e4m3fn", "float8_e4m3fn": "float8_e5m2"}
# An argument that can be one of these views can be the other.
_OTHER_VIEW = {"fused": "spaced", "spaced": "fused", "padded": "fused", "permuted": "spaced"}


def layout_laws(op: Op) -> Iterator[Law]:
    if "dense_inputs" not in op.waived:
        yield Law(OTHER_LAYOUT, another_layout, 3)
    if any(twins(op, {axis: value}) for axis, values in op.axes().items() for value in values):
        yield Law(OTHER_DTYPE, another_dtype, 1)


def another_layout(caller: Caller, case: Case) -> None:
    """The arguments get their strides one at a time, since a plan may be kept by some of them."""
    op, steps = caller.op, [case]
    while fewer := _with_a_view_less(op, steps[0]):
        steps.insert(0, fewer[case.seed % len(fewer)])
    others = {name: _OTHER_VIEW[x] for name, x in case.views.items() if x in _OTHER_VIEW}
    last = case.but(views=others)
    for each in steps + [last] * (bool(others) and not case.huge and takes(op, last)):
        caller.call(op.build(each))


def _with_a_view_less(op: Op, case: C) -> list[C]:
    """Some kernels need K and V to agree, and then only a condition takes both views away."""
    singly = (
        case.but(views={x: y for x, y in case.views.items() if x != name}) for name in case.views
    )
    together = (x.without for x in op.conditions(case) if len(x.without.views) < len(case.views))
    return [x for x in singly if takes(op, x)] or [x for x in together if takes(op, x)]


def another_dtype(caller: Caller, case: Case) -> None:
    op = caller.op
    caller.call(op.build(case))
    for axis, dtype in twins(op, op.config(case)).items():
        if takes(op, other := op.reconfigure(case, axis, dtype)):
            caller.call(op.build(other))


def twins(op: Op, config: Config) -> dict[str, str]:
    """The axes on which the kernel takes another dtype of the same width, and that dtype."""
    axes, dtypes = op.axes(), {x: y for x, y in config.items() if x in ("dtype", "cache_dtype")}
    return {
        axis: _TWINS[dtype] for axis, dtype in dtypes.items() if _TWINS.get(dtype) in axes[axis]
    }
