"""Finds out whether a kernel runs on hardware, in an interpreter, or not at all."""

from __future__ import annotations

from oracle.core.results import Mode, Trial
from oracle.engine.subject import Worker

_TRIALS = 24


def other_mode(worker: Worker) -> Mode | None:
    """How the kernel runs if not on hardware, as its first cases show."""
    subject, failed = worker.subject, False
    if not subject.on_cpu or subject.interpreted or subject.compiled_only:
        return None
    for index in range(_TRIALS):
        drawn = worker.ask("draw", index=index, attempt=index % 2, goal=None, law=None, avoid=[])
        outcome = worker.run(Trial(**drawn), min(subject.settings.timeout, 10))
        if outcome.other_mode or outcome.informative or outcome.kind == "hang":
            return outcome.other_mode
        failed |= outcome.kind == "exception"
    # It never comes to a launch, so the kind of kernel that its file holds must tell.
    return "interpreted" if failed and worker.ask("has_interpreted_kernels") else None


def mode_behind(worker: Worker, kind: str) -> Mode | None:
    """The mode that a failure of this kind may have hidden, by coming before the first launch."""
    hidden = kind == "exception" and worker.ask("has_interpreted_kernels")
    return other_mode(worker) if hidden else None
