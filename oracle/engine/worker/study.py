"""Further calls on a failing case, for what its op cannot say of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from oracle.core.caller import Caller
from oracle.core.explain import Call, Diagnosis, Spent, whereabouts
from oracle.core.explain.general import GeneralStudy
from oracle.core.laws import laws_of
from oracle.core.op import C, Op
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.clues import Clues
from oracle.engine.messages import Cause
from oracle.engine.worker import kin
from oracle.engine.worker.runner import Runner


def clues(op: Op, runner: Runner, case: C, others: Sequence[C], accounts: bool) -> Clues:
    """`others` are cases of other sizes. Without `accounts`, only the facts."""
    found = Clues()
    with contextlib.suppress(Spent, Unsupported, MemoryError):
        if study := _study(op, runner, case, others):
            found = found._replace(where=whereabouts.in_words(op, study.wrong))
            if accounts and (explanation := study.explanation()):
                found = found._replace(cause=Cause(*explanation))
    return found


def scatters(op: Op, runner: Runner, case: C) -> bool | None:
    """Whether the case's errors behave like roundings. None if that cannot be tested."""
    with contextlib.suppress(Spent, Unsupported):
        if (diagnosis := _diagnosis(op, runner, case)) and diagnosis.first:
            return GeneralStudy(diagnosis, [diagnosis.first]).scatters()
    return None


def culprit(op: Op, runner: Runner, law: str, case: C) -> C | None:
    try:
        with contextlib.suppress(Unsupported):
            laws_of(op)[law].check(Caller(op, runner), case)
    except Violation as violation:
        return violation.evidence["inputs"].case if "inputs" in violation.evidence else None
    return None


def _diagnosis(op: Op, runner: Runner, case: C) -> Diagnosis | None:
    try:
        Caller(op, runner).call(op.build(case))
    except Violation as violation:
        if {"inputs", "result", "wrong"} <= violation.evidence.keys():
            return Diagnosis(op, violation, Caller(op, runner))
    return None


def _study(op: Op, runner: Runner, case: C, others: Sequence[C]) -> GeneralStudy | None:
    diagnosis = _diagnosis(op, runner, case)
    if not diagnosis or not diagnosis.first:
        return None
    name = diagnosis.violation.evidence["result"]

    def bears_on_it(call: Call) -> bool:
        evidence = call.violation.evidence if call.violation else {"result": name, "wrong": None}
        return evidence.get("result") == name and "wrong" in evidence

    calls = diagnosis.calls(
        kin.plain(op, case), [*others, kin.grown(op, case), *(x for _, x in op.nearby(case))]
    )
    return GeneralStudy(diagnosis, [*filter(bears_on_it, calls)])
