"""Tested accounts of a failure of attention, in any of its forms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oracle.core.bench import Bench
from oracle.core.explain import Inquiry, agreed, investigate, stale_scratch, stray_write, unwritten
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.ops.paged_attention.explain import numbers
from oracle.ops.paged_attention.explain.formula import formulas
from oracle.ops.paged_attention.explain.masks import masks
from oracle.ops.paged_attention.explain.query import wrong_queries
from oracle.ops.paged_attention.explain.sight import read_off
from oracle.ops.paged_attention.explain.slots import leak
from oracle.ops.paged_attention.explain.study import Study

if TYPE_CHECKING:
    from oracle.ops.paged_attention.op import PagedAttention


def explain(op: PagedAttention, violation: Violation, bench: Bench | None) -> Explanation | None:
    def values(inquiry: Inquiry) -> Explanation | None:
        worst = wrong_queries(op, inquiry.first, 2) if inquiry.first else []
        return _account(Study(inquiry, worst[0])) if worst else None

    return investigate(op, violation, bench, stray_write, unwritten, stale_scratch, values)


def _account(study: Study) -> Explanation | None:
    """Exact hypotheses come first. If several causes fit, no vaguer account is tried."""
    if found := numbers.lse_base(study):
        return found
    if rivals := study.survivors([*masks(study.query), *formulas(study.query)]):
        return agreed(rivals)
    return (
        read_off(study)
        or leak(study.inquiry, study.query, study.twins)
        or numbers.overflow(study)
        or numbers.fitted_scale(study)
        or numbers.rounding(study)
    )
