"""One kernel's way through its shapes: checked, rehearsed and timed, in a worker of its own."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from oracle.core.results import MATCHES, Finding, Outcome, Recipe, Trial
from oracle.core.workloads import Task
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import FoundKernel
from oracle.engine.messages import NewService
from oracle.report.files import Folder
from oracle.report.timings import Timing
from oracle.tools.bench import figures
from oracle.tools.bench.request import Declared

if TYPE_CHECKING:
    from oracle.tools.bench.service import BenchService

Step = Literal["check", "check_twice", "rehearse", "time_chained", "time_plain"]
_NOT_HARDWARE = {
    "interpreted": "it runs in an interpreter here, whose time says nothing of hardware",
    "compiled only": "it is only compiled here, and does not run",
}


class _BenchWorker(Worker):
    ask: BenchService

    def __init__(self, spec: WorkerSpec, store: str) -> None:
        super().__init__(spec)
        self.new_service = NewService(f"{__package__}.service:BenchService", (store,))

    def take(self, step: Step, case: Recipe) -> Outcome:
        outcome = self._run(Trial(step, case), None, None)
        if outcome.status == "out of memory":
            self.reset()
        return outcome


@dataclass
class Entry:
    """A kernel on a task. It is open until it has a time, or a reason for having none."""

    task: Task
    timing: Timing
    cases: list[Recipe] = field(default_factory=list)
    open: bool = True
    checked: bool = False

    def close(self, reason: str | None) -> None:
        self.open, self.timing.reason = False, reason


class BenchClient:
    def __init__(
        self, candidate: FoundKernel, peer: str | None, folder: Folder, store: str
    ) -> None:
        self.report, self.device, self.peer = candidate.report, candidate.device, peer
        self.worker = _BenchWorker(candidate.spec, store) if candidate.spec else None
        self._folder = folder
        self._chains = False  # until a rehearsal shows that the calls can be chained
        self._rehearses = True
        self._wrong_at: Task | None = None
        self._uneven: dict[Task, tuple[Recipe, Outcome] | None] = {}

    @property
    def name(self) -> str:
        return self.report.name

    @property
    def op(self) -> str:
        return self.report.op or self.report.siblings[self.name]

    @property
    def ask(self) -> BenchService:
        assert self.worker
        return self.worker.ask

    def declared(self) -> Declared:
        if not self.worker:
            return Declared(self.op, (), (), ())
        return self.ask.declared()._replace(derive=self.ask.derive)

    def enter(self, task: Task) -> Entry:
        report = self.report
        timing = Timing(report.target, report.name, self.peer, report.version)
        timing.mode, timing.device, timing.reason = report.mode, report.device, report.reason
        entry = Entry(task, timing, open=bool(self.worker))
        if self.worker:
            entry.cases, refusal = self.ask.fitted(task.lay_out().cases)
            if refusal:
                self._settle(entry, entry.cases[-1], Outcome("refused", refusal))
        return entry

    def check(self, entry: Entry, *, alone: bool = False) -> None:
        """Memory that runs out beside other workers may be there when the kernel is alone."""
        if self._wrong_at:
            return
        failure = self._check_uneven(entry.task) or self._first_failure(entry)
        if not failure:
            entry.checked = True
            self._rehearse(entry)
        elif alone or failure[1].status != "out of memory":
            self._settle(entry, *failure)
        self._tidy()

    def time(self, entry: Entry) -> None:
        assert self.worker
        if not entry.checked:
            self.check(entry, alone=True)
        if entry.open and (wrong := self._wrong_at):
            entry.close(f"it is wrong at {wrong.work.name} {wrong.size_in_words}")
        if not entry.open:
            return
        outcome = self._run("time_chained" if self._chains else "time_plain", entry.cases[-1])
        if outcome.status == "failed" and self._chains and outcome.kind == "exception":
            self.worker.reset()  # one call could be captured, and a chain of them cannot
            outcome = self._run("time_plain", entry.cases[-1])
        if outcome.status == "passed":
            entry.open = False
            figures.record(entry.timing, *self.ask.measured())
        else:
            timed = replace(outcome, message=f"After many calls. {outcome.message}")
            self._settle(entry, entry.cases[-1], timed if outcome.status == "failed" else outcome)
        self._tidy()

    def ceilings(self, dtype: str) -> tuple[float, float] | None:
        """Of its device, measured in its process. None if they do not fit there."""
        assert self.worker
        rates = self.worker.extra(lambda: self.ask.ceilings(dtype))
        self._tidy()
        return rates

    def _check_uneven(self, task: Task) -> tuple[Recipe, Outcome] | None:
        """A small batch comes first, once for all sizes. A kernel is free to refuse it."""
        family = replace(task, size=task.work.sizes[0])
        if family not in self._uneven:
            cases, refusal = self.ask.fitted(task.lay_out(uneven=True).cases)
            outcomes = ((case, self._run("check", case)) for case in ([] if refusal else cases))
            ignored = ("passed", "refused", "out of memory")
            self._uneven[family] = next((o for o in outcomes if o[1].status not in ignored), None)
        return self._uneven[family]

    def _first_failure(self, entry: Entry) -> tuple[Recipe, Outcome] | None:
        for case in entry.cases:
            outcome = self._run("check_twice" if case is entry.cases[-1] else "check", case)
            if outcome.status != "passed":
                return case, outcome
            entry.timing.worst_share = max(entry.timing.worst_share or 0, round(outcome.share, 4))
        return None

    def _rehearse(self, entry: Entry) -> None:
        """A failed capture spoils the process, so it is not tried again."""
        assert self.worker
        if self._rehearses and self.ask.can_chain():
            status = self._run("rehearse", entry.cases[-1]).status
            if status == "out of memory":
                entry.checked = False
            else:
                self._chains = self._rehearses = status == "passed"
            if status != "passed":
                self.worker.reset()

    def _run(self, step: Step, case: Recipe) -> Outcome:
        assert self.worker
        return self.worker.take(step, case)

    def _tidy(self) -> None:
        if self.worker and self.worker.history:  # without one, it has no process
            self.ask.tidy()

    def _settle(self, entry: Entry, case: Recipe, outcome: Outcome) -> None:
        """Close an entry that gets no time."""
        timing = entry.timing
        entry.close(outcome.message)
        if outcome.status == "refused":
            timing.status = "refused"
        elif outcome.status == "out of memory":
            timing.reason = f"out of memory: {outcome.message}"
        elif outcome.status == "interpreted" or outcome.status == "compiled only":
            timing.mode, timing.reason = outcome.status, _NOT_HARDWARE[outcome.status]
        else:
            timing.status, timing.worst_share, self._wrong_at = "wrong", None, entry.task
            timing.reason = f"{outcome.message} {self._save(timing, case, outcome)}"

    def _save(self, timing: Timing, case: Recipe, outcome: Outcome) -> str:
        """Keep the case for `oracle replay`, and return it in words."""
        words = f"The case: {self.ask.describe(case)}."
        finding = Finding.of(Trial(MATCHES, case), outcome, words)
        finding.cause = f"bench-{outcome.symptom}"
        self._folder.save(self.report, finding)
        timing.case_file = finding.case_file
        return words
