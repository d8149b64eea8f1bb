"""Spreads blocks of work over workers, and hands the results back in order."""

from __future__ import annotations

import collections
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Generic, Self, TypeVar

from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.fork_server import interrupting

Item = TypeVar("Item")
Result = TypeVar("Result")
Block = Callable[[Worker], Iterable[Result]]
# Frameworks keep all that they have compiled, so a long search renews its processes.
_CASES_PER_PROCESS = 3000
_turns = itertools.count(os.getpid())  # so that pools and processes do not all begin on one GPU


class _Job(Generic[Result]):
    """A block, and the results that are on their way from its worker's thread."""

    def __init__(self, block: Block[Result]) -> None:
        self.wanted = True
        self._block = block
        self._results: SimpleQueue[tuple[Result] | None] = SimpleQueue()
        self._error: BaseException | None = None

    def run(self, worker: Worker) -> None:
        try:
            for result in self._block(worker) if self.wanted else ():
                self._results.put((result,))
                if not self.wanted:
                    return
        except BaseException as error:
            self._error = error

    def end(self) -> None:
        self._results.put(None)

    def __iter__(self) -> Iterator[Result]:
        while boxed := self._results.get():
            yield boxed[0]
        if self._error:
            raise self._error


class WorkerPool:
    """A kernel's workers, dealt out over its GPUs. Each starts when it is first needed."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._waiting: collections.deque[_Job] = collections.deque()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(spec.settings.workers)

    @property
    def size(self) -> int:
        """How many workers may run now."""
        return self._spec.share() if self._spec.share else self._spec.settings.workers

    def in_order(
        self, blocks: Iterator[Block[Result]], ahead: int
    ) -> Generator[Result, None, None]:
        """Each block's results as they arrive. Closing the generator gives up the rest.

        A block is taken from `blocks` only when the one `ahead` places before it has been consumed.
        """
        pending: collections.deque[_Job[Result]] = collections.deque()
        try:
            while True:
                for job in map(_Job, itertools.islice(blocks, ahead - len(pending))):
                    pending.append(job)
                    self._waiting.append(job)
                self._dispatch()
                if not pending:
                    return
                yield from pending[0]
                pending.popleft()
        finally:
            for job in pending:
                job.wanted = False

    def put_first(self, blocks: Sequence[Block[Result]]) -> None:
        """Run these before all that wait. Their results and their errors are dropped."""
        with self._lock:
            self._waiting.extendleft(map(_Job, reversed(blocks)))
        self._dispatch()

    def _dispatch(self, freed: Worker | None = None) -> None:
        with self._lock:
            self._idle += [freed] if freed else []
            while self._waiting and (self._idle or len(self._workers) < self.size):
                worker = self._idle.pop() if self._idle else self._new_worker()
                self._threads.submit(self._work, self._waiting.popleft(), worker)

    def _new_worker(self) -> Worker:
        gpus = self._spec.gpus or [None]
        self._workers.append(Worker(self._spec, gpus[next(_turns) % len(gpus)]))
        return self._workers[-1]

    def _work(self, job: _Job[Result], worker: Worker) -> None:
        try:
            if len(worker.history) >= _CASES_PER_PROCESS:
                worker.reset()
            job.run(worker)
            self._dispatch(worker)
        finally:
            job.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waiting.clear()
        for worker in self._workers:
            worker.dismiss()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.reset()


def in_order(
    spec: WorkerSpec, blocks: Iterator[Block[Result]], ahead: int
) -> Generator[Result, None, None]:
    """`WorkerPool.in_order`, by a pool of its own. Closing the generator ends the workers."""
    with WorkerPool(spec) as pool:
        yield from pool.in_order(blocks, ahead)


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], jobs: int) -> list[Result]:
    """Work on each item, `jobs` at a time. Ctrl-C ends the workers that the threads wait for."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(jobs) as threads:
        try:
            return list(threads.map(work, items))
        except KeyboardInterrupt:
            with interrupting():
                threads.shutdown(cancel_futures=True)
            raise
