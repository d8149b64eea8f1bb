"""The engine's side of a worker: typed requests to a process that may crash or hang."""

from __future__ import annotations

import operator
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar, cast

from oracle.core.results import LEAKS, Finding, Mode, Outcome, Recipe, Trial
from oracle.declare import UsageError
from oracle.engine.fork_server import Channel, ForkServer, Lost, OurError, oom_kills
from oracle.engine.known import Known
from oracle.engine.messages import Answer, Calling, Cause, Error, NewService, Request
from oracle.engine.settings import Settings
from oracle.engine.targets import Target

if TYPE_CHECKING:  # these import torch
    from oracle.engine.worker.plan import Planner
    from oracle.engine.worker.service import Service

P = ParamSpec("P")
T = TypeVar("T")
# Gives cases that need no file but the ones returned with them, in base64 by name.
Keeper = Callable[["Service", list[Recipe]], tuple[list[Recipe], dict[str, str]]]
_OWN_WORK_SECONDS = 1800
_LEAK_BYTES = 2**27
_PLUMBING = ("/oracle/engine/", "/oracle/core/", "/oracle/scenarios/", "/oracle/declare.py")


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs to get a kernel ready. Its last three are called in the worker."""

    fork_server: ForkServer
    settings: Settings
    target: Target | None = None
    on_cpu: bool = True
    name: str | None = None
    interpreted: bool = False
    compiled_only: bool = False
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them, if there are several
    share: Callable[[], int] | None = None  # of the jobs, while other kernels have the rest
    known: Known = field(default_factory=Known)
    planner: Planner | None = None  # in place of `Plan`
    keeper: Keeper | None = None  # for the case of each finding
    before_loading: Callable[[Service], None] | None = None


class _Remote:
    """Stands for a worker's service: calling a method here calls it there."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: self._worker.call(
            operator.methodcaller(name, *args, **kwargs)
        )


class Worker:
    """Starts its process on the first request, and again after it was lost.

    `worker.ask.describe(case)` calls that method of the process's `Service`. A subclass that needs
    a subclass of `Service` sets `new_service`, and declares the type of `ask`.
    """

    new_service = NewService("oracle.engine.worker.service:Service")
    retries_hangs = True  # whether a trial heeds a shorter timeout, so that a hang can be shrunk

    def __init__(self, spec: WorkerSpec, gpu: str | None = None) -> None:
        self.spec = spec
        self.gpu = gpu
        self.ask = cast("Service", _Remote(self))
        self.history: list[Recipe] = []  # the cases that this process has run
        self.printed = ""  # in the last trial
        self._errors: list[str] = []  # our own, in extras that a finding can do without
        self._held = 0  # bytes that its process had gained by the last trial
        self._sources: dict[str, str] = {}  # all that its process has told of
        self._channel: Channel | None = None
        self._dismissed = False
        self._calling = self._called = False
        self._timeout: float | None = None  # of the present trial's calls, if it has its own
        self.patience: float = _OWN_WORK_SECONDS  # while the kernel's code is not running

    def call(
        self, function: Callable[Concatenate[Service, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`function(service, ...)` in the worker, which imports the function's module."""
        if self._channel is None:
            self._start()
        try:
            return cast(T, self._exchange(Request(function, args, kwargs)))
        except Lost:
            self.close()
            raise

    def extra(self, request: Callable[[], T]) -> T | None:
        """None if the request brings the worker down or meets an error of our own."""
        try:
            return request()
        except OurError as error:
            self._errors.append(str(error))
            self.reset()
        except Lost:
            pass
        return None

    def run(self, trial: Trial, timeout: float | None = None, lifted: str | None = None) -> Outcome:
        """A crash or a hang is an outcome like any other. `lifted` is a waiver to disregard."""
        earlier, held = len(self.history) + len(trial.before), self._held
        outcome = self._run(trial, timeout, lifted)
        if outcome.status != "out of memory" or not self._is_small(trial):
            return outcome
        held = max(held, outcome.held)
        if outcome.kind == "crash" or (earlier and held >= _LEAK_BYTES):  # once may be bad luck
            self.reset()
            outcome = self._run(replace(trial, before=[]), timeout, lifted)
            if outcome.status == "passed" and held >= _LEAK_BYTES:
                return _leak(held, earlier)
        # Only the kernel's own requests have a kind. A full machine is not its fault.
        if outcome.status == "out of memory" and outcome.kind and self.ask.has_room():
            facts = f"The kernel runs out of memory on a small case: {outcome.message}"
            return replace(outcome, status="failed", message=facts, symptom="out-of-memory")
        return outcome

    def explain(self, trial: Trial, outcome: Outcome, experiments: bool = True) -> Cause | None:
        """The op's experiments may bring the worker down, and then there is no explanation."""
        return self.extra(lambda: self.ask.explain(trial, experiments))

    def complete(self, finding: Finding) -> None:
        """Give a finding all that its case needs in order to be saved and replayed."""
        trial, keeper = finding.trial, self.spec.keeper
        finding.digest = self.ask.digest(trial.case)
        if keeper and (kept := self.extra(lambda: self.call(keeper, [trial.case, *trial.before]))):
            (case, *before), finding.files = kept
            finding.trial = replace(trial, case=case, before=before)

    def reset(self) -> None:
        """The next trial gets a fresh process."""
        self.close()

    def close(self) -> None:
        channel, self._channel, self.history, self._held = self._channel, None, [], 0
        self._sources = {}
        if channel:
            channel.close()

    def switch_to(self, mode: Mode) -> None:
        """A trial has shown that the kernel does not run on hardware."""
        interpreted = mode == "interpreted"
        self.spec = replace(self.spec, interpreted=interpreted, compiled_only=not interpreted)
        self.close()

    def dismiss(self) -> None:
        """End the worker for good, from any thread."""
        self._dismissed = True
        if channel := self._channel:
            channel.hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self.close()
        if self._errors and not raised:
            raise OurError(self._errors[0])

    def _is_small(self, trial: Trial) -> bool:
        if (small := self.ask.is_small(trial.case)) is None:  # it could not be built
            self.reset()
            small = self.ask.is_small(trial.case)
        return bool(small)

    def _run(self, trial: Trial, timeout: float | None, lifted: str | None) -> Outcome:
        used, kills = bool(self.history), oom_kills()
        self._called, self.printed, self._timeout = False, "", timeout
        try:
            outcome = self.ask.run(trial, lifted)
        except Lost as lost:
            if lost.status == -signal.SIGKILL and oom_kills() != kills:
                kind = "crash" if self._calling else ""
                return Outcome("out of memory", "the system killed the worker", kind)
            if self._calling or (self._called and lost.status is not None):
                return _failure(lost, timeout or self.spec.settings.timeout)
            if used:  # an earlier call may have damaged the process
                return self._run(trial, timeout, lifted)
            raise OurError(str(lost)) from None
        finally:
            self._timeout = None
        self.history += [*trial.before, trial.case]
        self._held, self.printed = outcome.held, self._channel.printed() if self._channel else ""
        if outcome.sources:  # the process tells of a file once, and that outcome may be dropped
            self._sources = self._sources | outcome.sources
        outcome = replace(outcome, sources=self._sources)
        if outcome.needs_restart:
            self.reset()
        return outcome

    def _start(self) -> None:
        self._channel = self.spec.fork_server.spawn()
        if self._dismissed:
            raise OurError("the worker was dismissed")
        self._exchange(self.new_service)
        try:
            self._prepare()
        except UsageError:
            self.close()
            raise

    def _prepare(self) -> None:
        """Load the target, and select the kernel."""
        spec, settings = self.spec, self.spec.settings
        if spec.before_loading:
            self.call(spec.before_loading)
        if spec.target:
            path = [*filter(None, [] if settings.python else sys.path), str(Path.cwd())]
            patience, self.patience = self.patience, settings.compile_timeout
            try:
                if self.ask.load(spec.target, path, spec.on_cpu, self.gpu):
                    spec.fork_server.ml_dtypes = True
            except Lost as lost:
                slow = "does not finish (see --compile-timeout)"
                how = slow if lost.status is None else _death(lost.status)
                raise UsageError(f"importing it {how}. {_own_lines(lost.log)}".strip()) from None
            finally:
                self.patience = patience
        if spec.name:
            mode = spec.interpreted, spec.compiled_only
            self.ask.select(spec.name, settings.effort, settings.seed, *mode, spec.planner)

    def _exchange(self, request: Request | NewService) -> object:
        assert self._channel
        settings, timeout = self.spec.settings, self.patience
        self._calling = False
        self._channel.forget_printed()
        self._channel.send(request)
        while isinstance(message := self._channel.receive(timeout), Calling):
            self._calling, self._called = message.running, True
            timeout = (self._timeout or settings.timeout) if self._calling else self.patience
            if message.compiling:
                timeout = max(timeout, settings.compile_timeout)
        if isinstance(message, Error):
            raise (UsageError if message.usage else OurError)(message.text)
        assert isinstance(message, Answer)
        return message.value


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
    noise = (*_PLUMBING, 'File "<', "Extension modules:")
    return "\n".join(x for x in log.splitlines() if not any(part in x for part in noise)).strip()
