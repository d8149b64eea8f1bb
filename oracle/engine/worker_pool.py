"""Spreads blocks of work over workers, and hands the results back in order."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue, SimpleQueue
from typing import Self, TypeVar

from oracle.engine.client import Worker, WorkerSpec

Result = TypeVar("Result")
Block = Callable[[Worker], Iterable[Result]]
_Queue = SimpleQueue[tuple[Result] | None]  # None ends it
# Frameworks keep all that they have compiled, so a long search renews its processes.
_CASES_PER_PROCESS = 3000


class WorkerPool:
    """A kernel's workers, dealt out over its GPUs. Each starts when it is first needed."""

    def __init__(self, spec: WorkerSpec) -> None:
        gpus = spec.gpus or [None]
        first = os.getpid()  # so that the processes of pytest-xdist do not all begin on one
        self._workers = [
            Worker(spec, gpus[(first + number) % len(gpus)])
            for number in range(spec.settings.workers)
        ]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))

    def in_order(self, blocks: Iterator[Block[Result]], ahead: int) -> Iterator[Result]:
        """Each block's results as they arrive.

        A block is taken from `blocks` only when the one `ahead` places before it has been consumed,
        so what it may know of earlier results does not depend on timing.
        """
        pending: collections.deque[tuple[Future[None], _Queue[Result]]] = collections.deque()
        while True:
            for block in itertools.islice(blocks, ahead - len(pending)):
                results: _Queue[Result] = SimpleQueue()
                pending.append((self._threads.submit(self._work, block, results), results))
            if not pending:
                return
            future, results = pending.popleft()
            while boxed := results.get():
                yield boxed[0]
            future.result()

    def _work(self, block: Block[Result], results: _Queue[Result]) -> None:
        worker = self._idle.get()
        try:
            if len(worker.history) >= _CASES_PER_PROCESS:
                worker.reset()
            for result in block(worker):
                results.put((result,))
        finally:
            self._idle.put(worker)
            results.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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
