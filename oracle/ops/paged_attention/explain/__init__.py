"""Tested accounts of a failure of attention, in any of its forms."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from oracle.core.bench import Bench, differing
from oracle.core.explain import Inquiry, agreed, investigate, stale_scratch, stray_write, unwritten
from oracle.core.explain.inquiry import Spent
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.ops.paged_attention.explain import numbers, trends
from oracle.ops.paged_attention.explain.formula import formulas
from oracle.ops.paged_attention.explain.masks import masks
from oracle.ops.paged_attention.explain.query import Query, wrong_queries
from oracle.ops.paged_attention.explain.sight import read_off
from oracle.ops.paged_attention.explain.slots import leak
from oracle.ops.paged_attention.explain.study import Study

if TYPE_CHECKING:
    from oracle.ops.paged_attention.op import PagedAttention

_MOST_ELEMENTS = 2**24  # of one head's keys: each exhibit holds K and V in float64


def explain(op: PagedAttention, violation: Violation, bench: Bench | None) -> Explanation | None:
    def values(inquiry: Inquiry) -> Explanation | None:
        if not bench and (found := trends.all_zeros(inquiry)):
            return found
        with contextlib.suppress(Spent):
            query = worst_query(op, inquiry)
            if found := _account(Study(inquiry, query)) if query else None:
                return found
        return trends.common_factor(op, inquiry)

    return investigate(op, violation, bench, stray_write, unwritten, stale_scratch, values)


def worst_query(op: PagedAttention, inquiry: Inquiry) -> Query | None:
    """None if no value is wrong, or the query has too many keys to study."""
    worst = wrong_queries(op, inquiry.first, 2) if inquiry.first else []
    affordable = worst and worst[0].keys * inquiry.case.head_size <= _MOST_ELEMENTS
    return worst[0] if affordable else None


def _account(study: Study) -> Explanation | None:
    """Exact hypotheses come first. If several causes fit, no vaguer account is tried."""
    if found := numbers.lse_base(study):
        return found
    if rivals := study.survivors([*masks(study.query), *formulas(study.query)]):
        return agreed(rivals)
    wrong = [each for each in study.exhibits if each.wrong]
    return (
        _ignored_count(study)
        or (None if _needs_a_bias(study) else read_off(study))
        or leak(study.inquiry, study.query, [*study.twins[:3], *wrong[-2:]])
        or numbers.overflow(study)
        or numbers.fitted_scale(study)
        or numbers.narrow_logits(study)
        or numbers.rounding(study)
        or numbers.fitted_gain(study)
    )


def _needs_a_bias(study: Study) -> bool:
    """A wrong bias can silence a key as a mask would, but not once the slopes are nearly 0."""
    case = study.query.case
    flat = tuple(slope * 2.0**-30 for slope in case.alibi_slopes or ())
    return bool(flat and study.inquiry.passes(case.but(alibi_slopes=flat)))


def _ignored_count(study: Study) -> Explanation | None:
    """The case is right without padding, and a smaller `num_seqs` changes no bit of the output."""
    inquiry, case = study.inquiry, study.query.case
    if not case.padding_seqs or not inquiry.passes(case.but(padding_seqs=0, padding_rows=0)):
        return None
    launch = inquiry.launch(inquiry.inputs)
    assert launch
    for name in {"num_seqs", "num_seqs_tensor"} & launch.values.keys():
        launch.values[name] -= 1
    after = inquiry.peek(launch)
    if not after or differing({"out": after["out"].cpu()}, study.query.call.outputs):
        return None
    headline = "num_seqs is ignored: the padding is taken for sequences."
    return Explanation("ignored-num-seqs", headline)
