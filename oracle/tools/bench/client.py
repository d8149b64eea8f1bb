"""One kernel's way through its shapes: checked, rehearsed and timed, in a worker of its own."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from oracle.core.results import MATCHES, Finding, Outcome, Recipe, Trial
from oracle.core.typed import structure
from oracle.core.workloads import Derived, Task, Wanted
from oracle.engine.survey import FoundKernel
from oracle.report.files import Folder
from oracle.report.timings import Timing
from oracle.scenarios.player import Player
from oracle.tools.bench import figures
from oracle.tools.bench.request import Declared

SERVICE = "oracle.tools.bench.service"
_NOT_HARDWARE = {
    "interpreted": "it runs in an interpreter here, whose time says nothing of hardware",
    "compiled only": "it is only compiled here, and does not run",
}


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
        subject = candidate.subject
        self.player = Player(subject, SERVICE, kernel=self.name, store=store) if subject else None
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

    def tell(self, what: str, **arguments: object) -> Any:
        assert self.player
        return self.player.ask("tell", what=what, **arguments)

    def declared(self) -> Declared:
        if not self.player:
            return Declared(self.op, (), (), ())
        return Declared(*self.tell("declared"))._replace(derive=self._derive)

    def _derive(self, wanted: Wanted) -> Derived | None:
        return structure(Derived | None, self.tell("derive", wanted=asdict(wanted)), "the work")

    def enter(self, task: Task) -> Entry:
        report = self.report
        timing = Timing(report.target, report.name, self.peer, report.version)
        timing.mode, timing.device, timing.reason = report.mode, report.device, report.reason
        entry = Entry(task, timing, open=bool(self.player))
        if self.player:
            entry.cases, refusal = self.tell("fitted", cases=task.lay_out().cases)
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
        assert self.player
        if not entry.checked:
            self.check(entry, alone=True)
        if entry.open and (wrong := self._wrong_at):
            entry.close(f"it is wrong at {wrong.work.name} {wrong.size_in_words}")
        if not entry.open:
            return
        outcome = self._run("time_chained" if self._chains else "time_plain", entry.cases[-1])
        if outcome.status != "passed" and self._chains and outcome.kind == "exception":
            self.player.reset()  # one call could be captured, and a chain of them cannot
            outcome = self._run("time_plain", entry.cases[-1])
        if outcome.status == "passed":
            entry.open = False
            figures.record(entry.timing, *self.tell("measured"))
        else:
            timed = replace(outcome, message=f"After many calls. {outcome.message}")
            self._settle(entry, entry.cases[-1], timed if outcome.status == "failed" else outcome)
        self._tidy()

    def ceilings(self, dtype: str) -> tuple[float, float] | None:
        """Of its device, measured in its process. None if they do not fit there."""
        assert self.player
        rates = self.player.ask_extra("tell", what="ceilings", dtype=dtype)
        self._tidy()
        return rates

    def _check_uneven(self, task: Task) -> tuple[Recipe, Outcome] | None:
        """A small batch comes first, once for all sizes. A kernel is free to refuse it."""
        family = replace(task, size=task.work.sizes[0])
        if family not in self._uneven:
            cases, refusal = self.tell("fitted", cases=task.lay_out(uneven=True).cases)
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
        assert self.player
        if self._rehearses and self.tell("can_chain"):
            status = self._run("rehearse", entry.cases[-1]).status
            if status == "out of memory":
                entry.checked = False
            else:
                self._chains = self._rehearses = status == "passed"
            if status != "passed":
                self.player.reset()

    def _run(self, step: str, case: Recipe) -> Outcome:
        assert self.player
        return self.player.run(Trial(step, case))

    def _tidy(self) -> None:
        if self.player and self.player.history:  # without one, it has no process
            self.tell("tidy")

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
        words = f"The case: {self.tell('describe', case=case)}."
        finding = Finding(
            *(f"bench-{outcome.symptom}", outcome.kind, MATCHES, outcome.message, words, [], None),
            *(outcome.trace, outcome.symptom, [], False, Trial(MATCHES, case)),
        )
        self._folder.save(self.report, finding)
        timing.case_file = finding.case_file
        return words
