"""Spreads blocks of work over workers, and hands the results back in order."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from oracle.engine.subject import Subject, Worker

Result = TypeVar("Result")
Block = Callable[[Worker], Iterable[Result]]
_END = object()


def in_order(
    subject: Subject, blocks: Iterator[Block[Result]], ahead: int
) -> Generator[Result, None, None]:
    """Each block's results as they arrive. Closing the generator ends the workers.

    A block is taken from `blocks` only when the one `ahead` places before it has been consumed,
    so what it may know of earlier results does not depend on timing or on the number of workers.
    """
    workers = [Worker(subject) for _ in range(min(subject.settings.workers, ahead))]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def work(block: Block[Result], results: SimpleQueue[Any]) -> None:
        worker = idle.get()
        try:
            for result in block(worker):
                results.put(result)
        finally:
            idle.put(worker)
            results.put(_END)

    pending: collections.deque[tuple[Future[None], SimpleQueue[Any]]] = collections.deque()
    threads = ThreadPoolExecutor(len(workers))
    try:
        while True:
            for block in itertools.islice(blocks, ahead - len(pending)):
                results: SimpleQueue[Any] = SimpleQueue()
                pending.append((threads.submit(work, block, results), results))
            if not pending:
                return
            future, results = pending.popleft()
            yield from iter(results.get, _END)
            future.result()
    finally:
        for worker in workers:
            worker.dismiss()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.reset()
