"""Runs a kernel's saved failures once each, and does no more: nothing is shrunk or explained."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from oracle.core.results import SANITIZERS, Mode, Outcome, SavedCase, Trial
from oracle.declare import UsageError
from oracle.engine.finder import FoundKernel
from oracle.engine.listener import Listener
from oracle.engine.replay import Replay, worker_for
from oracle.engine.verdict import CannotRun


def rerun(
    kernel: FoundKernel, trials: Sequence[Trial], mode: Mode | None
) -> Iterator[tuple[str, Outcome]]:
    """Each case in words, and how it ends. `mode` is how the kernel ran before the save.

    The search that follows names a case that is invalid, or a kernel that cannot run.
    """
    spec = kernel.runnable
    spec = replace(spec, interpreted=spec.on_cpu and mode == "interpreted")
    cases = [SavedCase("", str(kernel.report.op), trial) for trial in trials]
    for tool in (None, *SANITIZERS.values()):
        some = [each for each in cases if SANITIZERS.get(each.trial.law) == tool]
        with contextlib.suppress(UsageError, CannotRun), worker_for(some, spec) as worker:
            replay = Replay(some, worker, kernel.report, Listener())
            for saved in some:
                with contextlib.suppress(UsageError):
                    yield worker.ask.describe(saved.trial.case), _outcome(replay, saved.trial)


def _outcome(replay: Replay, trial: Trial) -> Outcome:
    if trial.before and replay.worker.history:
        replay.worker.reset()
    outcome = replay.again(trial).outcome
    if mode := outcome.other_mode:
        replay.worker.switch_to(mode)
        outcome = replay.again(trial).outcome
    return outcome
