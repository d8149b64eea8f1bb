"""Runs a kernel's cases under each tool that has something to see in them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from oracle.core.results import SANITIZERS, Recipe, Trial
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.fork_server import Lost, OurError
from oracle.engine.sanitizer.reports import OF_BARRIERS, is_library
from oracle.engine.sanitizer.watching import Watched, watched
from oracle.engine.shrink import SHRINK_SECONDS, Failure, Shrinker
from oracle.engine.verdict import CannotRun

_STALLED_SECONDS = 120  # outside the kernel's calls. The tools' cases are quick to build and judge


@dataclass
class ToolRun:
    """What one tool made of its cases, up to its first complaint."""

    law: str
    due: list[Recipe] = field(default_factory=list)
    cases: int = 0
    failure: Failure | None = None
    problem: str | None = None  # why the others were not run
    harmless: list[str] = field(default_factory=list)
    left_out: int = 0  # cases whose kernels use mbarriers

    @property
    def tool(self) -> str:
        return SANITIZERS[self.law]


class Watch:
    """The search already soils fresh memory, so only the whole form has initcheck."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.whole = bool(spec.settings.sanitize)
        laws = [law for law, tool in SANITIZERS.items() if self.whole or tool != "initcheck"]
        self.tools = [ToolRun(law) for law in laws]
        self.kernels: set[str] = set()  # those that were launched, but for the libraries'
        self._workers: list[Worker] = []
        self._cancelled = False

    def run(self) -> None:
        with self._noting_problems(*self.tools), self._using(Worker(self.spec)) as scout:
            self._deal_out(scout)
        with ThreadPoolExecutor(len(self.tools)) as threads:
            list(threads.map(self._run_tool, [x for x in self.tools if x.due and not x.problem]))

    def look_at(self, cases: list[Recipe]) -> None:
        """Go on with cases that failed in the search, in the tools that are at work."""
        tools = [x for x in self.tools if x.due and not x.problem and x.tool != "initcheck"]
        tools = [x for x in tools if not x.left_out]
        for each in tools:
            each.due = cases
        with ThreadPoolExecutor(len(self.tools)) as threads:
            list(threads.map(self._run_tool, tools))

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        for worker in self._workers[:]:
            worker.dismiss()

    def _deal_out(self, scout: Worker) -> None:
        """A first run shows what each case launches, and compiles that once for all the tools."""
        if reason := scout.ask.why_not_sanitized():
            raise CannotRun(reason)
        taken = 0
        for case in scout.ask.sanitizer_cases(self.whole):
            launched = scout.extra(functools.partial(scout.ask.launched, case))
            own = [x for x in launched or () if not is_library(x)]
            self.kernels.update(own)
            taken += launched != []
            by_hand = set(own) - scout.ask.triton_kernels() if own else set()
            due = [
                each
                for each in self.tools
                if launched is None or (by_hand if each.tool in OF_BARRIERS else own)
            ]
            for each in due:
                # racecheck reports a race where one thread arrives at an mbarrier for its warp.
                if each.tool == "racecheck" and scout.ask.uses_mbarriers(launched and own):
                    each.left_out += 1
                else:
                    each.due.append(case)
        if not taken:
            raise CannotRun("the kernel refused every case for the sanitizer")

    def _run_tool(self, run: ToolRun) -> None:
        with (
            self._noting_problems(run),
            watched(self.spec, run.tool) as worker,
            self._using(worker),
        ):
            run.harmless = worker.harmless
            for trial in (Trial(run.law, case) for case in run.due):
                outcome = worker.run(trial)
                run.cases += outcome.status in ("passed", "failed")
                failure = Failure(outcome.pin(trial), outcome)
                if is_a_complaint(failure) or outcome.kind == "hang":
                    run.failure = _shrunk(worker, failure)
                    return
                if outcome.status == "failed":  # it may be a known failure, so the tool goes on
                    run.failure = run.failure or failure
            if not run.cases:
                raise CannotRun(f"{run.tool} judged no case: {outcome.status}")

    @contextlib.contextmanager
    def _using(self, worker: Worker) -> Iterator[Worker]:
        self._workers.append(worker)
        worker.patience = max(_STALLED_SECONDS, self.spec.settings.timeout)
        try:
            if self._cancelled:
                raise CannotRun("the search has ended")
            with worker:
                yield worker
        finally:
            self._workers.remove(worker)

    @contextlib.contextmanager
    def _noting_problems(self, *tools: ToolRun) -> Iterator[None]:
        try:
            yield
        except (CannotRun, Lost, OurError) as error:
            for each in tools:
                each.problem = str(error).strip().splitlines()[-1]


def is_a_complaint(failure: Failure) -> bool:
    """As opposed to a failure of the usual kind, which the search may have met too."""
    return failure.outcome.trace.startswith(tuple(SANITIZERS.values()))


def _shrunk(worker: Watched, failure: Failure) -> Failure:
    """Only racecheck prints so little that it can be asked again and again, for a few seconds."""
    if failure.outcome.kind != "race" or worker.sanitizer.tool != "racecheck":
        return failure
    shrinker = Shrinker(worker, failure, started=time.monotonic() - 0.8 * SHRINK_SECONDS)
    shrinker.admits = lambda trial: trial.law == failure.trial.law
    with contextlib.suppress(CannotRun):
        shrinker.shrink()
    return shrinker.best
