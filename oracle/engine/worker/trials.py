"""Runs one trial in this process, and sums it up as an outcome."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from random import Random

import torch

from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.compare import Score
from oracle.core.gpu_laws import Unproved
from oracle.core.op import Op
from oracle.core.results import MATCHES, Outcome, Trial
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.worker.plan import Plan, trial_of
from oracle.engine.worker.runner import Interpreted, KernelOutOfMemory, Runner, out_of_memory
from oracle.runtimes import autotune, compiled

OnViolation = Callable[[Violation], None]
_REASON_LENGTH = 600
_TURNS = 8
_BENCHMARKED_SHARE = 1 / 8


def outcome_of(calls: Callable[[], Outcome]) -> Outcome:
    """Here, and nowhere else, an exception becomes an outcome. Our own errors stay exceptions."""
    try:
        with torch.no_grad():
            return calls()
    except Violation as broken:
        facts = broken.facts, broken.kind, broken.symptom, broken.trace
        return Outcome("failed", *facts, needs_restart=broken.kind == "crash")
    except Unsupported as refusal:
        return Outcome("refused", str(refusal)[:_REASON_LENGTH] or "the kernel raised Unsupported")
    except Interpreted:
        return Outcome("interpreted", needs_restart=True)
    except KernelOutOfMemory as error:
        return Outcome("out of memory", str(error)[:_REASON_LENGTH], "exception", trace=error.trace)
    except Exception as error:
        if not out_of_memory(error):
            raise
        return Outcome("out of memory", str(error)[:_REASON_LENGTH])


def passed(score: Score, reached: Iterable[str] = ()) -> Outcome:
    """A case whose bound was too wide to tell anything reaches no goal."""
    goals = sorted(reached) if score.informative else []
    return Outcome("passed", share=score.share, informative=score.informative, reached=goals)


def attempt(plan: Plan, runner: Runner, trial: Trial, on_violation: OnViolation) -> Outcome:
    """`on_violation` sees a failure while its evidence is still in memory."""
    op, case = plan.op, plan.op.parse(trial.case)
    if reason := op.refusal(case):
        return Outcome("refused", reason)
    if trial.law not in plan.laws:
        return Outcome("refused", f"the law {trial.law!r} does not apply to this kernel here")

    def calls() -> Outcome:
        caller = Caller(op, runner, trial.repeats)
        for earlier in map(op.parse, trial.before):
            with contextlib.suppress(Violation, Unsupported):
                Caller(op, runner).call(op.build(earlier))
        try:
            plan.laws[trial.law].check(caller, case)
        except Unproved:
            return replace(passed(caller.score, plan.reached(case)), unproved=True)
        except Violation as violation:
            on_violation(violation)
            raise
        outcome = passed(caller.score, plan.reached(case))
        reached = [*outcome.reached, *map(trial_of, caller.traits)]
        return replace(outcome, reached=reached, traits=caller.traits, measures=caller.measures)

    depth: compiled.Depth = "whole" if trial.law == compiled.WHOLE_LAW else "resources"
    with runner.exclusive(case), compiled.as_far_as(depth), _tuning(op, case, trial) as tuning:
        outcome = outcome_of(calls)
    benchmark = {autotune.BENCHMARKED: "run"} if tuning.benchmarked else {}
    outcome = replace(outcome, configurations={**tuning.states, **benchmark})
    if outcome.status != "failed":
        return outcome
    promises = [goal for goal, law in plan.promised().items() if law == trial.law]
    return replace(outcome, reached=[*sorted(plan.reached(case)), *promises])


def _tuning(op: Op, case: Case, trial: Trial) -> AbstractContextManager[autotune.Tuning]:
    """Each turn is a compilation, so cases that share the others share a few turns."""
    luck = Random(f"tuning {case}")
    turn = zlib.crc32(repr(op.config(case)).encode()) + luck.randrange(_TURNS)
    benchmarked = trial.law == MATCHES and luck.random() < _BENCHMARKED_SHARE
    return autotune.choosing(trial.autotune or [autotune.BENCHMARKED] * benchmarked, turn)
