"""Tested hypotheses of a failure of attention, in any of its forms."""

from __future__ import annotations

import contextlib

from oracle.core.caller import Caller, differing
from oracle.core.explain import (
    Diagnosis,
    agreed,
    investigate,
    stale_scratch,
    stray_write,
    unwritten,
)
from oracle.core.explain.diagnosis import Spent
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.ops.attention.expected import AttentionJudge
from oracle.ops.attention.explain import numbers
from oracle.ops.attention.explain.formula import wrong_formulas
from oracle.ops.attention.explain.query import Query, wrong_queries
from oracle.ops.attention.explain.sight import read_off, wrong_keys
from oracle.ops.attention.explain.slots import leak
from oracle.ops.attention.explain.study import Study

_MOST_ELEMENTS = 2**24  # of one head's keys: each observation holds K and V in float64


def explain(op: AttentionJudge, violation: Violation, caller: Caller | None) -> Explanation | None:
    def values(diagnosis: Diagnosis) -> Explanation | None:
        if not caller and (found := numbers.all_zeros(diagnosis)):
            return found
        with contextlib.suppress(Spent):
            clean = _without_garbage(diagnosis)
            query = worst_query(op, clean)
            if found := _hypothesis(Study(clean, query)) if query else None:
                return found
        return numbers.common_factor(op, diagnosis)

    return investigate(op, violation, caller, stray_write, unwritten, stale_scratch, values)


def _without_garbage(diagnosis: Diagnosis) -> Diagnosis:
    """The failure with real keys behind its masks, if it has one: garbage fits no hypothesis.

    Some probes hide an extra key once it is a real one, but a census shows every key.
    """
    case = diagnosis.case
    if not diagnosis.first or not (case.outside_window or case.outside_mask):
        return diagnosis
    clean = case.but(outside_window=None, outside_mask=None)
    for each in (clean, clean.but(probe="census", peak=1.0)):
        call = diagnosis.call(diagnosis.build(each))
        if call and call.violation:
            call.violation.evidence |= {"inputs": call.inputs, "outputs": call.outputs}
            return Diagnosis(diagnosis.op, call.violation, diagnosis.caller)
    return diagnosis


def worst_query(op: AttentionJudge, diagnosis: Diagnosis) -> Query | None:
    """None if no value is wrong, or the query has too many keys to study."""
    worst = wrong_queries(op, diagnosis.first, 2) if diagnosis.first else []
    affordable = worst and worst[0].keys * diagnosis.case.head_size <= _MOST_ELEMENTS
    return worst[0] if affordable else None


def _hypothesis(study: Study) -> Explanation | None:
    """Exact hypotheses come first. If several causes fit, no vaguer hypothesis is tried."""
    if found := numbers.lse_base(study):
        return found
    if survivors := study.survivors([*wrong_keys(study.query), *wrong_formulas(study.query)]):
        masks = [each for each in survivors if each.cause in ("missed-key", "extra-key")]
        if masks and _needs_a_bias(study):
            survivors = [each for each in survivors if each not in masks]
        return agreed(survivors)
    wrong = [each for each in study.observations if each.wrong]
    return (
        _ignored_count(study)
        or (None if _needs_a_bias(study) else read_off(study))
        or leak(study.diagnosis, study.query, [*study.twins[:3], *wrong[-2:]])
        or numbers.overflow(study)
        or numbers.narrow_logits(study)  # on a few keys, such errors would also fit a scale
        or numbers.fitted_scale(study)
        or numbers.rounding(study)
        or numbers.fitted_gain(study)
    )


def _needs_a_bias(study: Study) -> bool:
    """A wrong bias can silence a key as a mask would, but not once the slopes are nearly 0."""
    case = study.query.case
    flat = tuple(slope * 2.0**-30 for slope in case.alibi_slopes or ())
    level = case.but(alibi_slopes=flat or None)
    return bool(flat) and all(map(study.diagnosis.passes, (level, level.but(probe="census"))))


def _ignored_count(study: Study) -> Explanation | None:
    """The case is right without padding, and a smaller `num_seqs` changes no bit of the output."""
    diagnosis, case = study.diagnosis, study.query.case
    if not case.padding_seqs or not diagnosis.passes(case.but(padding_seqs=0, padding_rows=0)):
        return None
    launch = diagnosis.launch(diagnosis.inputs)
    assert launch
    for name in {"num_seqs", "num_seqs_tensor"} & launch.values.keys():
        launch.values[name] -= 1
    after = diagnosis.peek(launch)
    if not after or differing({"out": after["out"].cpu()}, study.query.call.outputs):
        return None
    headline = "num_seqs is ignored: the padding is taken for sequences."
    return Explanation("ignored-num-seqs", headline)
