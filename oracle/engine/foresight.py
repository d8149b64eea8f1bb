"""Failures are looked into one after another. On an accelerator, this prepares for the next look.

There a new process takes seconds, and so does a case that has to be compiled. Nothing here changes
which trials are run for a finding, or how they end.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from oracle.core.results import Finding, Outcome, Trial
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.excuses import Excuses
from oracle.engine.fork_server import Lost, OurError
from oracle.engine.shrink import Failure
from oracle.engine.worker_pool import WorkerPool

_MOST_REHEARSED = 200  # triage looks at no more new failures


class WorkerWithSpare(Worker):
    """Once a trial has failed, the next process gets ready while the present one works."""

    def __init__(self, spec: WorkerSpec) -> None:
        super().__init__(spec)
        self._thread = ThreadPoolExecutor(1)
        self._spare: tuple[Worker, Future[None]] | None = None

    def run(self, trial: Trial, timeout: float | None = None, lifted: str | None = None) -> Outcome:
        outcome = super().run(trial, timeout, lifted)
        if outcome.status == "failed":
            self._start_a_spare()
        return outcome

    def _start_a_spare(self) -> None:
        if not self._spare:
            spare = Worker(self.spec)
            self._spare = spare, self._thread.submit(spare.ask.warm_up)

    def _start(self) -> None:
        if self._spare:
            spare, ready = self._spare
            with contextlib.suppress(Lost, OurError, UsageError):  # a new one will tell why
                ready.result()
                if spare.spec is self.spec:
                    self._channel, spare._channel = spare._channel, None
            spare.close()
            self._spare = None
            self._start_a_spare()
        if not self._channel:
            super()._start()

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if self._spare:
            self._spare[0].dismiss()
            self._thread.shutdown()
            self._spare[0].close()
        super().__exit__(raised)


class Rehearsals:
    """Triage runs each further failure again, with or without the conditions of a finding.

    The pool does that beforehand, many at a time. For a known failure its answer stands. For a new
    one the compilers' caches then have the case.
    """

    def __init__(self, pool: WorkerPool, excuses: Excuses) -> None:
        self._pool = pool
        self._excuses = excuses
        self._failures: collections.deque[Failure] = collections.deque()
        self._left = _MOST_REHEARSED

    def note(self, trial: Trial, outcome: Outcome) -> None:
        """From the pool's threads, which are ahead of the search."""
        if outcome.status == "failed" and outcome.kind not in ("crash", "hang"):
            self._failures.append(Failure(outcome.pin(trial), outcome))

    def start(self, findings: Sequence[Finding]) -> None:
        blocks = []
        while findings and self._failures:
            failure = self._failures.popleft()
            alike = [each for each in findings if each.signature == failure.outcome.signature]
            if any(each.known for each in alike) or (alike and self._left > 0):
                blocks.append(functools.partial(self._rehearse, failure, alike))
        if blocks and self._pool.size > 1:
            self._pool.put_first(blocks)

    def _rehearse(
        self, failure: Failure, alike: list[Finding], worker: Worker
    ) -> Iterator[Outcome]:
        if self._excuses.foresee(failure, worker) or self._left <= 0:
            return
        self._left -= 1
        trial = failure.trial
        names = [each.name for each in worker.ask.conditions(trial.case)]
        needs = max((x.needs for x in alike if set(names) >= set(x.needs)), key=len, default=names)
        if unwanted := [name for name in names if name not in needs]:
            yield worker.run(replace(trial, case=worker.ask.strip(trial.case, unwanted)))
