"""A kernel in a worker process, to try single cases on."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Self

from oracle.core.results import MATCHES, KernelReport, Trial
from oracle.declare import Unsupported, UsageError
from oracle.engine.fork_server import ForkServer
from oracle.engine.listener import Listener
from oracle.engine.replay import examine_trial
from oracle.engine.settings import Settings
from oracle.engine.subject import open_worker
from oracle.engine.survey import Survey
from oracle.report.text import finding_text

if TYPE_CHECKING:
    from oracle.core.case import Case


class Harness:
    """`with Harness(kernel) as harness: harness.check(case)`, for the cases of `oracle.strategies`.

    The kernel runs as under `oracle check`: guarded, judged, and in an interpreter if need be.
    """

    def __init__(self, target: Any) -> None:
        with contextlib.ExitStack() as stack:
            found = Survey(stack.enter_context(ForkServer()), Settings()).candidates([target])
            if len(found) != 1 or not found[0].subject:
                raise UsageError(found[0].report.reason if len(found) == 1 else "name one kernel")
            self._kernel = found[0].report
            self._worker = stack.enter_context(open_worker(found[0].subject))
            self.laws: list[str] = self._worker.ask("outline")["laws"]
            self._stack = stack.pop_all()

    def check(self, case: Case, law: str = MATCHES) -> None:
        """Raise `AssertionError` if the law is broken, or `Unsupported` if nothing was judged."""
        __tracebackhide__ = True
        kernel = self._kernel
        mode = "interpreted" if self._worker.subject.interpreted else kernel.mode
        report = KernelReport(kernel.target, kernel.name, kernel.op, mode, kernel.device)
        examine_trial(self._worker, Trial(law, case.to_json()), report, Listener())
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
