"""Hypotheses in terms of numbers: the LSE's base, a fitted scale, overflow and rounding."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from oracle.core.compare import shares
from oracle.core.explain import (
    Call,
    Diagnosis,
    agreed,
    complaint,
    narrow_arithmetic,
    nudged,
    redeclared,
    times,
)
from oracle.core.op import Explanation
from oracle.core.paged.pool import storable
from oracle.core.stream import Stream
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.expected import AttentionJudge
from oracle.ops.attention.explain.formula import rescaled
from oracle.ops.attention.explain.query import Query
from oracle.ops.attention.explain.study import Study
from oracle.spec.definition import Mistake

_PAST_EXP = 200.0  # a logit whose exp is out of float32's range, and far inside any finite mask
_FEW_BOUNDS, _NUDGES = 16, 8


def lse_base(study: Study) -> Explanation | None:
    """Declaring the other base is a remedy only if the kernel always uses it."""
    if study.diagnosis.violation.evidence["result"] != "lse":
        return None
    base, name, option = (2.0, "2", "2") if study.op.options.lse_base != 2 else (math.e, "e", '"e"')
    ratio = math.log(study.op.options.lse_base) / math.log(base)
    headline = f"The LSE is in base {name}."
    rebased = Mistake("lse-base", headline, lambda x: x.terms.but(lse=lambda s, _: s * ratio))
    found, op = agreed(study.survivors([rebased])), redeclared(study.op, lse_base=base)
    if not found or any(complaint(op, call.inputs, call.outputs) for call in study.calls):
        return found
    return found._replace(remedy=f"lse_base={option}")


def overflow(study: Study) -> Explanation | None:
    """The output is no number, or all 0, and the same call at an ordinary size is right."""
    query, passes = study.query, study.diagnosis.passes
    case, terms = query.case, query.terms
    products = terms.products[terms.seen]
    if query.got.isfinite().all():
        if query.got[: case.v_lanes].any():
            return None
        if case.peak > _PAST_EXP and passes(case.but(peak=_PAST_EXP)):
            return _floor(float(products.max())) if terms.seen.all() else None
    sizes = {
        "peak": f"scale q.k runs from {float(products.min()):.5g} to {float(products.max()):.5g}",
        "k_gain": f"K reaches {float(terms.k.abs().max()):.3g}",
        "v_gain": f"V reaches {float(terms.v.abs().max()):.3g}",
    }
    for name, phrase in sizes.items():
        if getattr(case, name) != 1 and passes(case.but(**{name: 1.0})):
            detail = f"Here {phrase}. The same pattern passes at a size near 1."
            headline = "An intermediate value overflows or underflows."
            return Explanation("overflow", headline, (detail,))
    if case.sinks and passes(case.but(sinks=(0.0,) * case.q_heads, peak=1.0)):
        detail = (
            f"Here the sink is {terms.sink:.5g}, and {sizes['peak']}. It passes with both near 0."
        )
        return Explanation("overflow", "The exponential of the sink overflows.", (detail,))
    return None


def _floor(top: float) -> Explanation | None:
    """No key is masked, and the logits pass well beyond the range of exp."""
    headline = "Logits far below 0 give an output of 0, as if a finite number stood for -inf."
    detail = f"Here the largest scale q.k is {top:.5g}. The same pattern passes near {_PAST_EXP:g}."
    return Explanation("overflow", headline, (detail,)) if top < -_PAST_EXP else None


def fitted_scale(study: Study) -> Explanation | None:
    """The factor on the scale that fits best. It must pass, and its double and half must not."""
    queries = [x for x in study.observations if (x.alike or x.wrong) and x.got.isfinite().all()]
    if sum(x.wrong for x in queries) < 2:
        return None
    centre, reach = 0.0, 6.0  # of the factor's log2
    for _ in range(4):
        study.check_budget()
        grid = centre + torch.linspace(-reach, reach, 33, dtype=torch.float64)
        misfit = torch.stack([_misfit(x, grid.exp2()) for x in queries]).sum(0)
        centre, reach = float(grid[misfit.nan_to_num(math.inf).argmin()]), reach / 12
    cause, headline, *_ = _in_words("scale", 2**centre)

    def tested(factor: float) -> Explanation | None:
        scaled = Mistake(cause, headline, lambda x: rescaled(x, x.terms.scale * factor))
        return agreed(study.survivors([scaled]))

    found = tested(2**centre)
    return found if found and not tested(2 * 2**centre) and not tested(2**centre / 2) else None


def fitted_gain(study: Study) -> Explanation | None:
    """The factor on the output that fits the worst query. It must fit every other call too."""
    query, lanes = study.query, study.query.case.v_lanes
    got, right = query.got[:lanes], query.right[0][:lanes]
    gain = float(got @ right / (right @ right))
    if not study.diagnosis.caller or not math.isfinite(gain) or not gain:
        return None
    scaled = Mistake(*_in_words("gain", gain)[:2], lambda x: x.terms.but(v=x.terms.v * gain))
    return agreed(study.survivors([scaled]))


def _misfit(query: Query, factors: Tensor) -> Tensor:
    terms = query.terms
    logits = (terms.capped(factors[:, None] * terms.products) + terms.bias)[:, terms.seen]
    lse = torch.logaddexp(logits.logsumexp(1, keepdim=True), torch.tensor(terms.sink))
    result = torch.cat([(logits - lse).exp() @ terms.v[terms.seen], lse], 1)
    errors = (result[:, : len(query.got)] - query.got) / query.right[1]
    return errors.square().sum(1).log1p()


def narrow_logits(study: Study) -> Explanation | None:
    """Logits, maxima or LSEs are kept in the dtype, which only `sums` of that dtype allow.

    The bound under such sums is too wide to show that. Instead, the error must be a few bounds at
    most, change at random with the inputs, and be gone where logits and LSEs are small.
    """
    diagnosis, query, case = study.diagnosis, study.query, study.query.case
    precision = study.op.precision(case.dtype)
    if not diagnosis.caller or precision.sums.unit >= precision.result.unit:
        return None
    numerics = {**study.op.options.numerics, "sums": case.dtype}
    op, first = redeclared(study.op, numerics=numerics), _signed_shares(query)
    if not first.abs().max() < _FEW_BOUNDS:
        return None
    short = case.with_lengths([(min(new, 12), min(total, 12)) for new, total in case.lengths])
    small = (short.but(probe=probe, peak=1.0) for probe in ("ladder", "constant"))
    if not all(map(diagnosis.passes, small)):
        return None
    tries = (diagnosis.call(_nudge(query.batch, Stream("logits", n))) for n in range(_NUDGES))
    near = [each for each in tries if each]
    calls = [*study.calls, *near]
    if len(near) < _NUDGES or any(complaint(op, each.inputs, each.outputs) for each in calls):
        return None
    at = first.abs().argmax()
    again = (
        torch.stack([_signed_shares(replace(query, call=each))[at] for each in near]) / first[at]
    )
    if not (again.mean().abs() < 0.5 and again.std() > 0.1):
        return None
    line = f"numerics={json.dumps(numerics)}"
    detail = (
        "Its errors grow with the logits or their LSE, as if those were rounded to the dtype. They"
        f" change at random with the inputs' low bits, and all of {len(calls)} calls pass"
        f" under {line}."
    )
    return Explanation(
        "narrow-arithmetic", "The arithmetic is narrower than declared.", (detail,), line
    )


def _signed_shares(query: Query) -> Tensor:
    right, bound = query.right
    return (query.got - right) / bound


def _nudge(batch: Batch, stream: Stream) -> Batch:
    seed = int(stream.integers(2**31, 1))  # sequences that share a page must agree on it
    near = _altered(batch, lambda x: nudged(x, Stream(seed)))
    case, sequences = batch.case.but(mixed_sizes=False), []
    for each in near.sequences:
        k, v = storable(case, each.k, each.v) if not case.formats[0].plain else (each.k, each.v)
        sequences.append(each._replace(k=k, v=k[..., : case.v_lanes] if case.latent else v))
    return replace(near, sequences=sequences)


def rounding(study: Study) -> Explanation | None:
    def errors(call: Call) -> Tensor:
        expected = study.op.expect(call.inputs)
        return ((call.outputs["out"].double() - expected.out) / expected.out_bound)[expected.judged]

    return narrow_arithmetic(study.diagnosis, study.calls, _nudge, errors, _altered)


def _altered(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    lanes, sequences = batch.case.v_lanes, []
    for each in batch.sequences:
        k = change(each.k)
        v = k[..., :lanes] if batch.case.latent else change(each.v)
        sequences.append(each._replace(q=change(each.q), k=k, v=v))
    return replace(batch, sequences=sequences)


def all_zeros(diagnosis: Diagnosis) -> Explanation | None:
    if not diagnosis.first or diagnosis.first.outputs["out"].any():
        return None
    return Explanation("zero-output", "The output is all zeros.")


def common_factor(op: AttentionJudge, diagnosis: Diagnosis) -> Explanation | None:
    """A gain or a scale, of all heads or of one, without which the result is right.

    It is for ordinary data, and costs little at any length of context.
    """
    evidence = diagnosis.violation.evidence
    pooled = "trend" in evidence
    # A case that was shrunk until one element fails has too few keys to tell faults apart.
    if not diagnosis.case.ordinary or not (pooled or (diagnosis.first and not diagnosis.caller)):
        return None
    expected, outputs = op.expect(diagnosis.inputs), evidence["outputs"]
    out = outputs["out"].double()

    def worst(x: Tensor) -> float:
        return float(shares(x, expected.out, expected.out_bound)[expected.judged].max())

    found = []
    for name, trend in expected.trends.items():
        excess = trend.excess(out - expected.out)
        head = int((excess / trend.allowance)[:-1].abs().argmax())
        for at, heads in ((-1, slice(None)), (head, head)):
            mended, factor = out.clone(), 1 + float(excess[at])
            if name == "gain":
                mended[:, heads] /= factor
            else:
                mended[:, heads] -= excess[at] * trend.direction[:, heads]
            decisive = abs(excess[at]) > trend.allowance[at] and 2 * worst(mended) < worst(out)
            if decisive and not complaint(op, diagnosis.inputs, {"out": mended}):
                found.append(_in_words(name, factor, at))
                break
    return agreed(found)


def _in_words(name: str, factor: float, head: int = -1) -> Explanation:
    cause, what = ("output-gain", "output") if name == "gain" else ("effective-scale", "scale")
    of = f" of head {head}" if head >= 0 else ""
    return Explanation(cause, f"The {what}{of} is {times(factor)} what it should be.")
