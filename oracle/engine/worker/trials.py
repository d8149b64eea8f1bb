"""Runs one trial in this process, and sums it up as an outcome."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch

from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.results import Outcome, Trial
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Interpreted, KernelOutOfMemory, Runner, out_of_memory
from oracle.runtimes import compiled

OnViolation = Callable[[Violation], None]
_REASON_LENGTH = 600


def attempt(plan: Plan, runner: Runner, trial: Trial, on_violation: OnViolation) -> Outcome:
    """`on_violation` sees a failure while its evidence is still in memory."""
    case = plan.op.parse(trial.case)
    if reason := plan.op.refusal(case):
        return Outcome("refused", reason)
    if trial.law not in plan.laws:
        return Outcome("refused", f"the law {trial.law!r} does not apply to this kernel here")
    depth: compiled.Depth = "whole" if trial.law == compiled.WHOLE_LAW else "resources"
    with runner.exclusive(case), torch.no_grad(), compiled.as_far_as(depth):
        try:
            return _judged(plan, runner, trial, case, on_violation)
        except Unsupported as refusal:
            reason = str(refusal)[:_REASON_LENGTH] or "the kernel raised Unsupported"
            return Outcome("refused", reason)
        except Interpreted:
            return Outcome("interpreted", needs_restart=True)
        except Exception as error:
            if not out_of_memory(error):
                raise
            outcome = Outcome(
                "out of memory", str(error)[:_REASON_LENGTH], needs_restart=runner.needs_restart
            )
            if isinstance(error, KernelOutOfMemory):
                return replace(outcome, kind="exception", trace=error.trace)
            return outcome


def _judged(
    plan: Plan, runner: Runner, trial: Trial, case: Case, on_violation: OnViolation
) -> Outcome:
    op, caller = plan.op, Caller(plan.op, runner, trial.repeats)
    for earlier in map(op.parse, trial.before):
        with contextlib.suppress(Violation, Unsupported):
            Caller(op, runner).call(op.build(earlier))
    try:
        plan.laws[trial.law].check(caller, case)
    except Violation as violation:
        on_violation(violation)
        return Outcome(
            "failed",
            violation.facts,
            violation.kind,
            violation.symptom,
            violation.trace,
            reached=sorted(plan.reached(case)),
            needs_restart=runner.needs_restart,
        )
    return Outcome(
        "passed",
        share=caller.score.share,
        informative=caller.score.informative,
        reached=sorted(plan.reached(case)) if caller.score.informative else [],
        traits=caller.traits,
        measures=caller.measures,
        needs_restart=runner.needs_restart,
    )
