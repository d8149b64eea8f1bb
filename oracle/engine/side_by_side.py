"""Searches several kernels at once, each in a thread of its own and with its share of the jobs.

A worker takes seconds to load a target and to open a GPU, so many kernels are done soonest with one
worker each. As they finish, the rest get their jobs.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace

from oracle.core.results import Finding, KernelReport, Report, Trial
from oracle.engine.finder import FoundKernel
from oracle.engine.fork_server import interrupting
from oracle.engine.listener import Listener


class InTurn(Listener):
    """Hands on to a listener what several threads tell it, one thing at a time."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.Lock()

    def earlier(self, kernel: KernelReport) -> list[Trial]:
        with self._lock:
            return self._listener.earlier(kernel)

    def planned(self, kernel: KernelReport, cases: int) -> None:
        with self._lock:
            self._listener.planned(kernel, cases)

    def advanced(self, kernel: KernelReport) -> None:
        with self._lock:
            self._listener.advanced(kernel)

    def failing(self, kernel: KernelReport, facts: str) -> None:
        with self._lock:
            self._listener.failing(kernel, facts)

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        with self._lock:
            self._listener.found(kernel, finding)

    def finished(self, kernel: KernelReport, report: Report) -> None:
        with self._lock:
            self._listener.finished(kernel, report)


def side_by_side(
    kernels: list[FoundKernel],
    report: Report,
    examine: Callable[[FoundKernel], None],
    finish: Callable[[FoundKernel], None],
    jobs: int,
) -> None:
    """`examine` each kernel of the report that can run, and then `finish` it in this thread.

    Until then the report holds a copy of the kernel's, so it is never written while it changes.
    """
    unfinished = [at for at, kernel in enumerate(kernels) if kernel.spec]
    futures: dict[Future[None], int] = {}

    def share(at: int) -> int:
        others = unfinished[:]
        each, rest = divmod(jobs, len(others))
        return max(each + (others.index(at) < rest), 1)

    def conclude(at: int) -> None:
        report.kernels[at] = kernels[at].report
        finish(kernels[at])

    with ThreadPoolExecutor(jobs) as threads:
        try:
            for at, kernel in enumerate(kernels):
                if not kernel.spec:
                    finish(kernel)
                    continue
                report.kernels[at] = copy.deepcopy(kernel.report)
                spec = replace(kernel.spec, share=functools.partial(share, at))
                futures[threads.submit(examine, replace(kernel, spec=spec))] = at
            for future in as_completed(futures):
                future.result()
                unfinished.remove(futures[future])
                conclude(futures[future])
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            if unfinished:
                with interrupting():
                    threads.shutdown(cancel_futures=True)
    for at in unfinished:
        conclude(at)
