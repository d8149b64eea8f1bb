"""A kernel in a worker process, to try single cases on."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Self

from oracle.core.results import MATCHES, KernelReport, SavedCase, Trial
from oracle.declare import Unsupported, UsageError
from oracle.engine.client import Worker
from oracle.engine.finder import KernelFinder
from oracle.engine.fork_server import ForkServer
from oracle.engine.listener import Listener
from oracle.engine.replay import Replay
from oracle.engine.settings import Settings
from oracle.report.text import finding_text

if TYPE_CHECKING:
    from oracle.core.case import Case


class Harness:
    """`with Harness(kernel) as harness: harness.check(case)`, for the cases of `oracle.strategies`.

    The kernel runs as under `oracle check`: guarded, judged, and in an interpreter if need be.
    Harnesses that are given one `fork_server` import torch only once.
    """

    def __init__(self, target: object, fork_server: ForkServer | None = None) -> None:
        with contextlib.ExitStack() as stack:
            fork_server = fork_server or stack.enter_context(ForkServer())
            found = KernelFinder(fork_server, Settings()).candidates([target])
            if len(found) != 1 or not found[0].spec:
                raise UsageError(found[0].report.reason if len(found) == 1 else "name one kernel")
            self._kernel = found[0].report
            self._worker = stack.enter_context(Worker(found[0].spec))
            self.laws = list(self._worker.ask.outline().laws)
            self._stack = stack.pop_all()

    def check(self, case: Case, law: str = MATCHES) -> None:
        """Raise `AssertionError` if the law is broken, or `Unsupported` if nothing was judged."""
        __tracebackhide__ = True
        kernel = self._kernel
        mode = "interpreted" if self._worker.spec.interpreted else kernel.mode
        report = KernelReport(kernel.target, kernel.name, kernel.op, mode, kernel.device)
        saved = SavedCase("the case", str(kernel.op), Trial(law, case.to_json()))
        Replay([saved], self._worker, report, Listener()).run()
        if report.findings:
            raise AssertionError(finding_text(report, report.findings[0]))
        if report.verdict != "pass":
            raise Unsupported(report.reason)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
