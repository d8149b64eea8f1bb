"""Why a kernel with a state is wrong: where it reads and writes states, or in its formula."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING

from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.expectations import Expectation, Expectations, Within, judge
from oracle.core.explain import (
    Call,
    Diagnosis,
    Fit,
    Hypothesis,
    Spent,
    agreed,
    investigate,
    narrow_arithmetic,
    stale_scratch,
    stray_write,
    survivors,
    unwritten,
)
from oracle.core.formats import bits
from oracle.core.op import Explanation
from oracle.core.violation import Violation
from oracle.declare import UsageError
from oracle.ops.state import batch, mistakes
from oracle.ops.state.batch import S
from oracle.spec.case import Tensors
from oracle.spec.explain import nudge

if TYPE_CHECKING:
    from oracle.ops.state.op import StateOp

Guesses = Iterable[tuple[Explanation, mistakes.Expected]]
_LEAST_SECONDS = 3  # that `oracle.verify` may study a failure for
_FEWEST_CELLS = 16  # of a head's state, for one factor to say something of them
_FEWEST_CALLS = 3  # on which a hypothesis of one result alone must hold


def explain(op: StateOp[S], violation: Violation, caller: Caller | None) -> Explanation | None:
    with contextlib.suppress(Spent):
        if found := _misplaced(Diagnosis(op, violation, caller)):
            return found
    steps = _stray_state, stray_write, _not_stored, _unwritten_out, stale_scratch
    return investigate(op, violation, caller, *steps, functools.partial(_wrong_values, op))


def whereabouts(inputs: Tensors[S], violation: Violation) -> str:
    """The sequence and the token of a wrong value."""
    runs, evidence = batch.runs(inputs), violation.evidence
    index, slots = evidence["index"][0], batch.written(runs)
    if evidence["result"] == "out":
        run = next(each for each in runs if index < each.rows.stop)
        first = int(evidence["wrong"][run.rows].flatten(1).any(1).nonzero()[0])
        place = f"That is token {index - run.rows.start:,} of sequence {run.sequence}"
        return f"{place}, whose first wrong token is {first:,}."
    stores = ((run, n) for run in runs for n, x in run.stores.items() if slots[x[0]] == index)
    run, count = next(stores)
    after = "" if inputs.case.window else f" after its token {count - 1:,}"
    return f"Its first index counts the slots written: that is sequence {run.sequence}'s{after}."


def _misplaced(diagnosis: Diagnosis) -> Explanation | None:
    """The call is right with the same states in other strides, or in lower slots."""
    case = diagnosis.case
    if case.transposed and diagnosis.passes(case.but(transposed=False)):
        headline = "The strides inside a slot of state are ignored."
        return Explanation("ignored-stride", headline, remedy='assumes=["dense_inputs"]')
    if not case.first_slot or not diagnosis.passes(case.but(first_slot=0)):
        return None
    elements, itemsize = case.slot_elements, case.dtype_of("state").itemsize
    counts = [("the slot", 1, power) for power in (7, 8, 15, 16, 24)]
    counts += [("the offset in elements", elements, power) for power in (31, 24)]
    counts += [("the offset in bytes", elements * itemsize, power) for power in (31, 32)]
    limits = [(-(-(2**n) // step), x, n) for x, step, n in counts]
    for slot, what, power in sorted(limits, key=itemgetter(0)):  # of equals, the usual one first
        inside = case.num_slots < slot <= case.first_slot + case.num_slots
        if inside and diagnosis.passes(case.but(first_slot=slot + 1)) is False:
            if not diagnosis.passes(case.but(first_slot=slot - case.num_slots)):
                return None
            detail = f"The same states pass in slots just below {slot:,}, and fail from there on."
            headline = f"An index overflows where {what} reaches 2^{power}."
            return Explanation("wrapped-offset", headline, (detail,))
    return None


def _stray_state(diagnosis: Diagnosis) -> Explanation | None:
    """Whose write it is follows from the sequences without which it goes away."""
    case, violation = diagnosis.case, diagnosis.violation
    if violation.kind != "stray write" or violation.evidence.get("buffer") != "state":
        return None
    index = violation.evidence.get("index")
    if case.padding and diagnosis.passes(case.but(padding=())):
        remedy = 'assumes=["scratch_null_slot"]' if index and index[0] == 0 else None
        return Explanation("padding-slot", "A padding sequence writes a state.", remedy=remedy)
    if not index:
        return None
    slots = case.slots().view(case.num_seqs, -1) + case.first_slot
    for sequence, draft in (slots == index[0]).nonzero().tolist():
        full = case.but(query_lens=tuple(n or 1 for n in case.query_lens))
        if not case.query_lens[sequence] and diagnosis.passes(full):
            return Explanation("empty-slot", "The slot of a sequence without tokens is written.")
        if draft >= max(case.query_lens[sequence], 1):
            return Explanation("wrong-draft", "A state goes to a draft that has no token.")
    return Explanation("wrong-slot", "A state is written to a slot that is not its sequence's.")


def _not_stored(diagnosis: Diagnosis) -> Explanation | None:
    """An exact probe leaves most of a state as it was, so normal values must agree."""
    case, first = diagnosis.case, diagnosis.first
    if not first or (whole := _left_whole(first)) is None:
        return None
    normal = diagnosis.call(diagnosis.build(case.but(probe="normal", unused="stale")))
    if normal and normal.wrong and _left_whole(normal) is None:
        return None
    headline = f"{'The' if whole else 'Part of the'} new state is not stored."
    return Explanation("state-not-stored", headline, ("It holds what it held before the call.",))


def _left_whole(call: Call) -> bool | None:
    """Whether the wrong states are unchanged as a whole. None unless each wrong element is."""
    if not call.violation or call.violation.evidence["result"] != "state":
        return None
    before = call.inputs.tensors["state"][list(batch.written(batch.runs(call.inputs)))]
    same, wrong = bits(before) == bits(call.outputs["state"]), call.violation.evidence["wrong"]
    return bool(same[wrong.flatten(1).any(1)].all()) if same[wrong].all() else None


def _unwritten_out(diagnosis: Diagnosis) -> Explanation | None:
    return unwritten(diagnosis) if diagnosis.violation.evidence.get("result") == "out" else None


def _wrong_values(op: StateOp[S], diagnosis: Diagnosis) -> Explanation | None:
    """With old states in the unused slots, a result shows which of them was read."""
    if not diagnosis.first:
        return None
    case = diagnosis.case
    stale = None if case.unused == "stale" else diagnosis.call(_with_stale_slots(diagnosis.inputs))
    others = (diagnosis.call(diagnosis.build(x), alike=False) for x in _others(op, case))
    calls = [stale or diagnosis.first, *filter(None, others)]
    if case.unused in ("nan", "inf") and not any(call.wrong for call in calls):
        headline = "A state that must not be read reaches the result, as if multiplied by 0."
        return Explanation("leaked-slot", headline, remedy='assumes=["finite_unused_slots"]')
    right = {id(call.inputs): op.expectations(call.inputs) for call in calls}

    def fitting(guesses: Guesses, observed: Sequence[Call], *results: str) -> list[Explanation]:
        fit = functools.partial(_fit, diagnosis, right, results)
        return survivors([Hypothesis(x, functools.partial(fit, y)) for x, y in guesses], observed)

    if found := fitting(mistakes.of(op, case), calls, "out", "state"):
        return agreed(found)
    inexact = [x for x in calls if x.inputs.case.probe not in op.definition.exact_probes]
    if rounding := narrow_arithmetic(diagnosis, inexact, nudge, functools.partial(_errors, op)):
        return rounding
    if len(case.state_shape) > 2 and (decayed := _decayed_too_much(calls, right)):
        return decayed
    # A chunked kernel has one formula for each result and each term, so a mistake in one of them
    # is no other recurrence. On few tokens it may still be a known one.
    name = diagnosis.violation.evidence["result"]
    short = [replace(x, alike=True) for x in calls if x.inputs.case.query_lens == case.query_lens]
    partly = agreed(fitting(mistakes.in_the_formula(op), short, name))
    if not partly or len(short) < _FEWEST_CALLS:
        return None
    detail = f"That gives `{name}` on sequences of these lengths, but not both results on all."
    return partly._replace(details=(detail,))


def _decayed_too_much(
    calls: Sequence[Call], right: Mapping[int, Expectations]
) -> Explanation | None:
    """`out` is right, and each head's stored state is the right one times a factor below 1."""
    wrong, partly_kept = [call for call in calls if call.wrong], False
    for call in wrong:
        own, got = right[id(call.inputs)], call.outputs["state"].double()
        if not isinstance(state := own["state"], Within):
            return None
        dots, squares = ((x * state.values).sum((-2, -1), True) for x in (got, state.values))
        gain = (dots / squares).nan_to_num(1).clamp(0, 1)
        try:
            judge({**own, "state": replace(state, values=gain * state.values)}, call.outputs)
        except Violation:
            return None
        partly_kept |= got[0, 0].numel() >= _FEWEST_CELLS and bool(((gain - 0.5).abs() < 0.4).any())
    headline = "The stored state has decayed too much."
    detail = "It is off by one factor for each head, and out is right: see the last chunk's gates."
    return Explanation("wrong-decay", headline, (detail,)) if partly_kept else None


def _with_stale_slots(inputs: Tensors[S]) -> Tensors[S]:
    return batch.assemble(inputs.case.but(unused="stale"), batch.values_in(inputs))


def _others(op: StateOp[S], case: S) -> Iterator[S]:
    """Many formulas fit one small case, so they must foresee other values and more tokens too."""
    plain = case.but(unused="stale", exponents=(0, 0))
    wide = plain.having(**{name: max(case.sizes[name], 19) for name in op.resizable()})
    longer = wide.but(query_lens=tuple(n and max(n, case.drafts or 5) for n in case.query_lens))
    for step, probe in enumerate(dict.fromkeys((case.probe, *op.definition.probes, "normal")), 1):
        yield from (x.but(probe=probe, seed=case.seed + step) for x in (plain, longer))


def _fit(
    diagnosis: Diagnosis,
    right: Mapping[int, Expectations],
    results: Sequence[str],
    expected: mistakes.Expected,
    call: Call,
) -> Fit:
    diagnosis.check_budget()
    deadline = diagnosis.violation.evidence.get("deadline")
    if deadline and time.process_time() > deadline + _LEAST_SECONDS:
        raise Spent
    try:
        mistaken, own = expected(call.inputs), right[id(call.inputs)]
        score = judge({x: _widened(mistaken[x], own[x]) for x in results}, call.outputs)
    except (Violation, UsageError):
        return Fit.NO
    return Fit.CLOSELY if score.informative else Fit.LOOSELY


def _widened(mistaken: Expectation, right: Expectation) -> Expectation:
    """The bound is for the right values. What a mistake adds to a row is rounded too."""
    if not isinstance(mistaken, Within) or not isinstance(right, Within):
        return mistaken
    added = (mistaken.values - right.values).abs().nan_to_num(0, 0).amax(-1, keepdim=True)
    return replace(mistaken, bounds=mistaken.bounds + added / 32, secondary=False)


def _errors(op: StateOp[S], call: Call) -> Tensor:
    interval = op.expectations(call.inputs)["out"].interval(call.outputs["out"].dtype)
    assert interval
    assert interval.bounds is not None
    return (call.outputs["out"].double() - interval.values) / interval.bounds
