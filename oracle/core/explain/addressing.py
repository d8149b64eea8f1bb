"""Failures that depend on where the data lies: strides, and indices too large for their type."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from torch import Tensor

from oracle.core.buffer import VIEWS, span, view_strides
from oracle.core.explain.diagnosis import Diagnosis
from oracle.core.formats import bits
from oracle.core.op import Condition, Explanation
from oracle.core.paged.op import PagedOp
from oracle.core.paged.placement import place
from oracle.core.paged.pool import cache_names, cache_shape
from oracle.core.sizes import Size
from oracle.core.views import in_pairs
from oracle.core.violation import Violation
from oracle.declare import Unsupported

_DRAWS = 40  # to learn which arguments can be views
_PLACES = ("strided_", "uneven_", "big_pool", "high_pages")


def pool_views(op: PagedOp, inputs: Any, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """K and V among a call's tensors, each as [pages, page_size, kv_heads, lanes...]."""
    shape = cache_shape(inputs.case, inputs.placement.num_pages)
    return op.layout.views(shape, *(tensors[name] for name in cache_names(op.layout)))


def needed_places(diagnosis: Diagnosis) -> list[Condition]:
    """The strides and pool sizes without which the case passes."""
    conditions = diagnosis.op.conditions(diagnosis.case)
    return [c for c in conditions if c.name.startswith(_PLACES) and diagnosis.passes(c.without)]


def misaddressed(diagnosis: Diagnosis, condition: Condition) -> Explanation | None:
    stated, passing = diagnosis.case.views, condition.without.views
    if passing == stated:
        return _wrapped(diagnosis)
    # A condition may cover K and V together, where only one of them is at fault.
    gone = [name for name in stated if name not in passing]
    singly = [{n: view for n, view in stated.items() if n != name} for name in gone if gone[1:]]
    layouts = [] if diagnosis.case.huge else [passing, *singly]
    if layouts and condition.name.startswith("strided_") and (one := _borrowed(diagnosis, gone)):
        return one
    return next(filter(None, (_ignored_stride(diagnosis, views) for views in layouts)), None)


def _borrowed(diagnosis: Diagnosis, own: Sequence[str]) -> Explanation | None:
    """A view fails by itself, and passes once another argument has the same gaps."""
    op, case = diagnosis.op, diagnosis.case
    draws = (op.generate(Random(n), op.config(case), Size(2, 2**10)) for n in range(_DRAWS))
    taken = {pair for each in draws for pair in each.views.items()}
    for view in ("padded", "fused"):
        groups = in_pairs(sorted(name for name, each in taken if each == view))
        ours = next((group for group in groups if set(group) & set(own)), [])
        alone = dict.fromkeys(ours, view)
        if len(groups) < 2 or not ours or diagnosis.passes(case.but(views=alone)) is not False:
            continue
        for group in groups:
            both = case.but(views=alone | dict.fromkeys(group, view))
            if group != ours and diagnosis.passes(both):
                a, b = sorted([ours[0], group[0]])
                detail = f"It passes when both are given as {VIEWS[view]}, and not if one is."
                headline = f"One stride is used for both {a} and {b}."
                return Explanation("ignored-stride", headline, (detail,))
    return None


def _ignored_stride(diagnosis: Diagnosis, actual: dict[str, str]) -> Explanation | None:
    """Lay the data out in the `actual` views, but state the strides of the case that fails.

    Only a kernel that does not use the stated strides is right then.
    """
    stated = diagnosis.case.views
    if not (launch := diagnosis.launch(diagnosis.build(diagnosis.case.but(views=actual)))):
        return None
    names = [name for name in launch.values if stated.get(name) != actual.get(name)]
    true = {name: launch.values[name] for name in names}
    false = {name: _misstated(true[name], stated.get(name, "dense")) for name in names}
    launch.values |= false
    with contextlib.suppress(Violation, Unsupported):
        with launch.guard():
            returned = launch.fire()
        for name, tensor in true.items():
            bits(tensor).copy_(bits(false[name]).as_strided(tensor.shape, tensor.stride()))
        originals = {id(false[name]): true[name] for name in names}
        items = returned if isinstance(returned, list) else [returned]
        launch.judge(launch.collect([originals.get(id(item), item) for item in items]))
        name = names[0]
        detail = (
            f"{name} has strides {list(false[name].stride())}, and the kernel is right if its data"
            f" lies at strides {list(true[name].stride())} instead."
        )
        headline = f"The strides of {' and '.join(names)} are ignored."
        return Explanation("ignored-stride", headline, (detail,))
    return None


def _misstated(tensor: Tensor, view: str) -> Tensor:
    """A copy of the tensor's memory, seen through the strides of `view`."""
    shape, strides = tensor.shape, view_strides(tensor.shape, view)
    memory = bits(tensor).new_full((max(span(shape, strides), span(shape, tensor.stride())),), -1)
    memory.as_strided(shape, tensor.stride()).copy_(bits(tensor))
    return memory.view(tensor.dtype).as_strided(shape, strides)


def _wrapped(diagnosis: Diagnosis) -> Explanation | None:
    """Move the pages to just below, and just above, each limit of an integer type."""
    op, case = diagnosis.op, diagnosis.case
    if not isinstance(op, PagedOp) or not op.kernel.names(*cache_names(op.layout)):
        return None
    if not (launch := diagnosis.launch(diagnosis.inputs)):
        return None
    k, _ = pool_views(op, diagnosis.inputs, launch.memory.tensors)
    limits = _limits(case.page_size, k.stride(0), k.itemsize)
    del launch, k
    low = case.but(min_page=0, min_offset=0)
    pages = place(low).num_pages
    for page in sorted(page for page in limits if pages < page <= case.first_page + pages):
        if diagnosis.passes(low.but(min_page=page)) is False:
            if not diagnosis.passes(low.but(min_page=page - pages - 1)):
                return None
            detail = f"The same tokens pass in pages just below {page:,}, and fail from there on."
            headline = f"An index overflows where {', or '.join(limits[page])}."
            return Explanation("wrapped-offset", headline, (detail,))
    return None


def _limits(page_size: int, stride: int, itemsize: int) -> dict[int, list[str]]:
    """What reaches a power of two at which page."""
    counts = [
        ("the page id", 1, (7, 8, 15, 16, 24)),
        ("the slot", page_size, (15, 16, 24, 31) if page_size > 1 else (31,)),
        ("the offset in elements", stride, (24, 31, 32)),
        ("the offset in bytes", stride * itemsize, (31, 32) if itemsize > 1 else ()),
    ]
    limits = defaultdict(list)
    for what, step, powers in counts:
        for power in powers:
            limits[-(-(2**power) // step)].append(f"{what} reaches 2^{power}")
    return limits
