"""Tested hypotheses of a wrong page copy."""

from __future__ import annotations

from oracle.core.case import Case
from oracle.core.explain import Diagnosis
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.declare import Unsupported


def backwards(diagnosis: Diagnosis) -> Explanation | None:
    """Within one cache, the kernel is right if it is handed each pair as (target, source)."""
    case = diagnosis.case.but(larger=None, sources=None, views={})
    for other in (case, case.but(pairs=3, seed=case.seed + 1)):
        if diagnosis.passes(other) or not _right_if_swapped(diagnosis, other):
            return None
    return Explanation("misordered-pairs", "Each pair is read as (target, source).")


def wrapped(diagnosis: Diagnosis) -> Explanation | None:
    """The same pairs pass just below the limit of an integer type, and fail from there on."""
    case = diagnosis.case
    low = case.but(min_page=0, min_offset=0, views={})
    if not case.first_page or not diagnosis.passes(low):
        return None
    inputs = diagnosis.build(low)
    pages, stride = max(inputs.source.count, inputs.target.count), inputs.target.contents[0].numel()
    counts = [("the offset in bytes", stride * case.stored.itemsize, power) for power in (31, 32)]
    counts += [("the offset in elements", stride, power) for power in (31, 32)]
    counts += [("the page id", 1, power) for power in (15, 16)]
    limits: dict[int, list[str]] = {}
    for what, step, power in counts:
        limits.setdefault(-(-(2**power) // step), []).append(f"{what} reaches 2^{power}")
    for page in sorted(page for page in limits if pages < page <= 2 * case.first_page + pages):
        if diagnosis.passes(low.but(min_page=page)) is False:
            if not diagnosis.passes(low.but(min_page=page - pages - 1)):
                return None
            headline = f"An index overflows where {' and '.join(limits[page])}."
            return Explanation("wrapped-offset", headline, (f"It fails from page {page:,} on.",))
    return None


def _right_if_swapped(diagnosis: Diagnosis, case: Case) -> bool:
    if not (launch := diagnosis.launch(diagnosis.build(case))):
        return False
    pairs = launch.values["pairs"]
    pairs.copy_(pairs.flip(1))
    launch.memory.seal()
    try:
        return bool(launch.again())
    except (Violation, Unsupported):
        return False
