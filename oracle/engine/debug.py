"""`--debug`: the kernel runs in this process, where a debugger can stop it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from oracle.core.results import Outcome, Trial
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.messages import NewService, Request
from oracle.engine.targets import IN_WORKER

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service


class Debugged(Worker):
    """No timeout applies, and a crash ends the process."""

    def __init__(self, spec: WorkerSpec) -> None:
        # Nothing is planned, so the kernel need not be stopped at its first interpreted launch.
        super().__init__(replace(spec, interpreted=spec.on_cpu))
        self.service = cast("Service", self.new_service.made(lambda _: None))
        self._prepared_for: WorkerSpec | None = None

    def run(self, trial: Trial, timeout: float | None = None, lifted: str | None = None) -> Outcome:
        outcome = self.ask.run(trial, lifted)
        if outcome.symptom in ("raises-BdbQuit", "raises-KeyboardInterrupt"):
            raise KeyboardInterrupt
        return outcome

    def _start(self) -> None:
        if self._prepared_for is not self.spec:
            self._prepared_for = self.spec
            os.environ[IN_WORKER] = "1"  # while it is loaded, a script must not start its own check
            try:
                self._prepare()
            finally:
                del os.environ[IN_WORKER]

    def _exchange(self, request: Request | NewService) -> object:
        assert isinstance(request, Request)
        return request.function(self.service, *request.args, **request.kwargs)
