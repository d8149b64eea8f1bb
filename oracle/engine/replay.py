"""Runs saved trials again, on any target."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from oracle.core.results import (
    COMPILES,
    MATCHES,
    SANITIZERS,
    KernelReport,
    Report,
    SavedCase,
    Trial,
)
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.debug import Debugged
from oracle.engine.finder import FoundKernel
from oracle.engine.listener import Listener
from oracle.engine.run import A_REPLAY, each_kernel, session
from oracle.engine.sanitizer.watching import watched
from oracle.engine.search import Attempt, Attempts, Search
from oracle.engine.settings import Settings
from oracle.engine.targets import recorded


class Replay(Search):
    """Saved cases, in their order. A pass must have judged every one. Overtime repeats them."""

    def __init__(
        self,
        cases: Sequence[SavedCase],
        worker: Worker,
        report: KernelReport,
        listener: Listener,
        seconds: float = 0,
    ) -> None:
        super().__init__(worker, report, listener, seconds)
        self._cases = cases
        self._next = 0  # the index at which to go on in another mode
        self._unjudged: list[str] = []

    def attempts(self) -> Attempts:
        for index in self.indices(len(self._cases)):
            if index >= self._next:
                saved = self._cases[index % len(self._cases)]
                yield (attempt := self.again(saved.trial)._replace(at=index))
                self._next, outcome = index + 1, attempt.outcome
                if outcome.status not in ("passed", "failed"):
                    source = f"{saved.source}: " if self._cases[1:] else ""
                    self._unjudged.append(f"{source}{outcome.status}: {outcome.message}")

    def again(self, trial: Trial) -> Attempt:
        worker, history = self.worker, self.worker.history[:]
        compiles = trial.law == COMPILES
        if worker.spec.compiled_only and (compiles or self.settings.compile_only):
            trial = replace(trial, law=COMPILES)
        elif compiles:  # a kernel that can be run is judged on such a case
            trial = replace(trial, law=MATCHES)
        outcome = worker.run(trial)
        if isinstance(worker, Debugged) and worker.service.interpreted_launches:
            self.note_mode("interpreted")
        return Attempt(trial, outcome, history, saved=True, printed=worker.printed)

    def shortfall(self) -> str | None:
        if not self._unjudged:
            return None
        count = f"{len(self._unjudged)} of {self.report.planned} calls were not judged, such as "
        return count * (self.report.planned > 1) + self._unjudged[0]


def replay(
    saved: SavedCase, targets: Sequence[object], settings: Settings, listener: Listener
) -> Report:
    """Without targets, the case runs on the kernel that it was found on."""
    with session(replace(settings, op=saved.op), A_REPLAY) as (report, finder):
        if ours := saved.op in finder.environment.ops:
            _validate(finder.spec, saved)
        places = targets or [origin(saved)]
        try:
            kernels = _namesakes(finder.candidates(places), saved)
        except UsageError as error:  # the case's op may be misspelt
            raise UsageError(f"{saved.source}: {error}") from None
        if not ours and (spec := next((each.spec for each in kernels if each.spec), None)):
            _validate(spec, saved)  # only a target knows an op of its own

        def examine(kernel: FoundKernel, seconds: float) -> None:
            with worker_for([saved], kernel.runnable) as worker:
                Replay([saved], worker, kernel.report, listener, seconds).run()

        each_kernel(kernels, report, listener, examine, settings.seconds)
    return report


def origin(saved: SavedCase) -> str:
    """The target on which a case was found."""
    if not saved.target:
        raise UsageError(f"{saved.source} names no target; give one with --target")
    return recorded(saved.target)


def worker_for(cases: Sequence[SavedCase], spec: WorkerSpec) -> AbstractContextManager[Worker]:
    if spec.settings.debug:
        return Debugged(spec)
    tool = next(filter(None, (SANITIZERS.get(each.trial.law) for each in cases)), None)
    return watched(spec, tool) if tool else Worker(spec)


def _namesakes(kernels: list[FoundKernel], saved: SavedCase) -> list[FoundKernel]:
    """Of a target that has a kernel with the saved one's name, only that kernel."""
    name = (saved.target or "").rpartition(":")[2]
    having = {each.target.label for each in kernels if each.report.name == name}
    return [x for x in kernels if x.report.name == name or x.target.label not in having]


def _validate(spec: WorkerSpec, saved: SavedCase) -> None:
    try:
        with Worker(spec) as worker:
            digest = worker.ask.open_saved(saved)
    except UsageError as error:
        raise UsageError(f"{saved.source} is not a valid case: {error}") from None
    if digest and digest != saved.digest:
        raise UsageError(
            f"{saved.source} is damaged: it no longer builds the inputs that were saved."
            ' If you edited it on purpose, remove its "digest"'
        )
