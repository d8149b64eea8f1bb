"""A kernel under test, and the workers that run it and outlive its crashes."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from oracle.core.results import LEAKS, Outcome, Recipe, Trial
from oracle.declare import UsageError
from oracle.engine.fork_server import Channel, ForkServer, Lost, OurError, oom_kills
from oracle.engine.known import Known
from oracle.engine.settings import Settings
from oracle.engine.targets import Target

_OWN_WORK_SECONDS = 1800
_LEAK_BYTES = 2**27


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs to get a kernel ready."""

    fork_server: ForkServer
    settings: Settings
    target: Target | None = None
    on_cpu: bool = True
    name: str | None = None
    interpreted: bool = False
    compiled_only: bool = False
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them, if there are several
    known: Known = field(default_factory=Known)

    def in_mode(self, mode: str) -> WorkerSpec:
        """The subject, now that a trial has shown that it does not run on hardware."""
        return replace(
            self, interpreted=mode == "interpreted", compiled_only=mode == "compiled only"
        )


class Worker:
    """Starts its process on the first request, and again after it was lost."""

    def __init__(self, subject: WorkerSpec, gpu: str | None = None) -> None:
        self.subject = subject
        self.gpu = gpu
        self.history: list[Recipe] = []  # the cases that this process has run
        self.errors: list[str] = []  # our own, in extras that a finding can do without
        self.printed = ""  # in the last trial
        self._held = 0  # bytes that its process had gained by then
        self._channel: Channel | None = None
        self._dismissed = False
        self._calling = self._called = False

    def ask(self, request: str, patience: float | None = None, **arguments: Any) -> Any:
        """The answer of a method of the worker's `Service`. `patience` shortens the timeout."""
        if self._channel is None:
            self._start()
        try:
            return self._exchange(request, patience, arguments)
        except Lost:
            self.reset()
            raise

    def ask_extra(self, request: str, **arguments: Any) -> Any:
        """None if the request brings the worker down or meets an error of our own."""
        try:
            return self.ask(request, **arguments)
        except OurError as error:
            self.errors.append(str(error))
            self.reset()
        except Lost:
            pass
        return None

    def run(
        self, trial: Trial, patience: float | None = None, lifted: str | None = None
    ) -> Outcome:
        """A crash or a hang is an outcome like any other. `lifted` is a waiver to disregard."""
        earlier, held = len(self.history) + len(trial.before), self._held
        outcome = self._run(trial, patience, lifted)
        if outcome.status != "out of memory" or not self._is_small(trial):
            return outcome
        held = max(held, outcome.held)
        if outcome.kind == "crash" or (earlier and held >= _LEAK_BYTES):  # once may be bad luck
            self.reset()
            outcome = self._run(replace(trial, before=[]), patience, lifted)
            if outcome.status == "passed" and held >= _LEAK_BYTES:
                return _leak(held, earlier)
        # Only the kernel's own requests have a kind. A full machine is not its fault.
        if outcome.status == "out of memory" and outcome.kind and self.ask("has_room"):
            facts = f"The kernel runs out of memory on a small case: {outcome.message}"
            return replace(outcome, status="failed", message=facts, symptom="out-of-memory")
        return outcome

    def _is_small(self, trial: Trial) -> bool:
        if (small := self.ask("is_small", case=trial.case)) is None:  # it could not be built
            self.reset()
            small = self.ask("is_small", case=trial.case)
        return bool(small)

    def _run(self, trial: Trial, patience: float | None, lifted: str | None) -> Outcome:
        used, kills = bool(self.history), oom_kills()
        self._called, self.printed = False, ""
        try:
            outcome = Outcome(**self.ask("run", patience, trial=vars(trial), lifted=lifted))
        except Lost as lost:
            if lost.status == -signal.SIGKILL and oom_kills() != kills:
                kind = "crash" if self._calling else ""
                return Outcome("out of memory", "the system killed the worker", kind)
            if self._calling or (self._called and lost.status is not None):
                return _failure(lost, patience or self.subject.settings.timeout)
            if used:  # an earlier call may have damaged the process
                return self._run(trial, patience, lifted)
            raise OurError(str(lost)) from None
        self.history += [*trial.before, trial.case]
        self._held, self.printed = outcome.held, self._channel.printed() if self._channel else ""
        if outcome.needs_restart:
            self.reset()
        return outcome

    def reset(self) -> None:
        """The next request gets a fresh process."""
        channel, self._channel, self.history = self._channel, None, []
        self._held = 0
        if channel:
            channel.close()

    def switch_to(self, mode: str) -> None:
        """A trial has shown that the kernel does not run on hardware."""
        self.subject = self.subject.in_mode(mode)
        self.reset()

    def dismiss(self) -> None:
        """End the worker for good, from any thread."""
        self._dismissed = True
        if channel := self._channel:
            channel.hang_up()

    def _start(self) -> None:
        self._channel = self.subject.fork_server.spawn()
        if self._dismissed:
            raise OurError("the worker was dismissed")
        self._prepare()

    def _prepare(self) -> None:
        """Load the target, and select the kernel."""
        subject, settings = self.subject, self.subject.settings
        try:
            if subject.target:
                path = [*filter(None, [] if settings.python else sys.path), str(Path.cwd())]
                loading = {"target": vars(subject.target), "path": path, "on_cpu": subject.on_cpu}
                loading["gpu"] = self.gpu
                if self._exchange("load", None, loading, settings.compile_timeout):
                    subject.fork_server.ml_dtypes = True
        except Lost as lost:
            self.reset()
            how = (
                "does not finish (see --compile-timeout)"
                if lost.status is None
                else _death(lost.status)
            )
            raise UsageError(f"importing it {how}. {_own_lines(lost.log)}".strip()) from None
        if subject.name:
            plan: dict[str, Any] = {"effort": settings.effort, "seed": settings.seed}
            plan |= {"interpreted": subject.interpreted, "compiled_only": subject.compiled_only}
            plan |= {"planner": settings.focus.planner, "arguments": settings.focus.arguments}
            self.ask("select", name=subject.name, **plan)

    def _exchange(
        self,
        request: str,
        patience: float | None,
        arguments: dict[str, Any],
        limit: float = _OWN_WORK_SECONDS,
    ) -> Any:
        assert self._channel
        settings, timeout = self.subject.settings, limit
        self._calling = False
        self._channel.forget_printed()
        self._channel.send(do=request, **arguments)
        while "calling" in (message := self._channel.receive(timeout)):
            self._calling, self._called = message["calling"], True
            timeout = (patience or settings.timeout) if self._calling else limit
            if message.get("compiling"):
                timeout = max(timeout, settings.compile_timeout)
        if "usage" in message:
            raise UsageError(message["usage"])
        if "error" in message:
            raise OurError(message["error"])
        return message["answer"]


@contextlib.contextmanager
def open_worker(subject: WorkerSpec) -> Iterator[Worker]:
    worker = Worker(subject)
    try:
        yield worker
    finally:
        worker.reset()
    if worker.errors:
        raise OurError(worker.errors[0])


def _leak(held: int, calls: int) -> Outcome:
    facts = (
        f"The kernel leaks memory: its process gained {held / 2**20:,.0f} MiB in {calls:,} cases,"
        " and then ran out on a small one, which passes in a new process."
    )
    return Outcome("failed", facts, "out of memory", LEAKS)


def _failure(lost: Lost, timeout: float) -> Outcome:
    if lost.status is None:
        facts = f"The kernel did not return within {timeout:g} s (--timeout)."
        return Outcome("failed", facts, "hang", "hang", _own_lines(lost.log))
    facts = f"The kernel {_death(lost.status)}."
    return Outcome("failed", facts, "crash", "crash", _own_lines(lost.log))


def _death(status: int) -> str:
    if status >= 0:
        return f"ended the process with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"killed the process with {names.get(-status, f'signal {-status}')}"


def _own_lines(log: str) -> str:
    """A worker's last words, without the frames that only led to the kernel."""
    plumbing = (
        "/oracle/engine/",
        "/oracle/core/",
        "/oracle/declare.py",
        'File "<',
        "Extension modules:",
    )
    lines = [line for line in log.splitlines() if not any(part in line for part in plumbing)]
    return "\n".join(lines).strip()
