"""`--debug`: the kernel runs in this process, where a debugger can stop it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from oracle.core.results import Outcome, Trial
from oracle.engine.subject import Worker, WorkerSpec
from oracle.engine.targets import IN_WORKER


class Debugged(Worker):
    """No timeout applies, and a crash ends the process."""

    def __init__(self, subject: WorkerSpec) -> None:
        from oracle.engine.worker.service import Service  # imports torch

        # Nothing is planned, so the kernel need not be stopped at its first interpreted launch.
        super().__init__(replace(subject, interpreted=subject.on_cpu))
        self._service = Service(lambda **_: None)
        os.environ[IN_WORKER] = "1"  # while it is loaded, a script must not start its own check
        try:
            self._prepare()
        finally:
            del os.environ[IN_WORKER]

    @property
    def interprets(self) -> bool:
        return bool(self._service.interpreted_launches)

    def switch_to(self, mode: str) -> None:
        super().switch_to(mode)
        self._prepare()

    def ask(self, request: str, patience: float | None = None, **arguments: Any) -> Any:
        return self._exchange(request, patience, arguments)

    def run(
        self, trial: Trial, patience: float | None = None, lifted: str | None = None
    ) -> Outcome:
        outcome = Outcome(**self.ask("run", trial=vars(trial), lifted=lifted))
        if outcome.symptom in ("raises-BdbQuit", "raises-KeyboardInterrupt"):
            raise KeyboardInterrupt
        return outcome

    def _exchange(
        self, request: str, patience: float | None, arguments: dict[str, Any], limit: float = 0
    ) -> Any:
        return getattr(self._service, request)(**arguments)


@contextlib.contextmanager
def debugged(subject: WorkerSpec) -> Iterator[Worker]:
    yield Debugged(subject)
