"""One worker for each rank. They run a trial together, and what goes wrong names a rank."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from oracle.core.results import KernelReport, Outcome, Trial
from oracle.engine.client import WorkerSpec
from oracle.engine.fork_server import Lost, OurError
from oracle.engine.messages import NewService
from oracle.engine.verdict import NO_HARDWARE
from oracle.scenarios.client import ScenarioWorker
from oracle.scenarios.ranks.terms import LAW, Places

if TYPE_CHECKING:
    from oracle.scenarios.ranks.service import RankService

Answer = TypeVar("Answer")

_BACKENDS = {"cpu": "gloo", "cuda": "NCCL"}
_GRACE_SECONDS = 2.0
_BAD_ENDS = ("crash", "exception", "hang")  # the likeliest cause first
_LEFT_WAITING = re.compile(
    r"Timed out waiting|Connection (closed|reset) by peer|Broken pipe|timeout caused pair closure"
    r"|collective operation timeout|remote process exited"
)


class _Rank(ScenarioWorker):
    ask: RankService
    laws = (LAW,)

    def __init__(self, spec: WorkerSpec, device: str = "cpu", rank: int = 0) -> None:
        super().__init__(spec)
        self.new_service = NewService(f"{__package__}.service:RankService", (device, rank))


class RankGroup(_Rank):
    """Its own process only draws and describes cases. Trials run on its members, one for each rank.

    Those start on the first trial, and again after anything but a clean return. A collective gives
    up after the timeout, so a rank that then still runs is stuck elsewhere.
    """

    retries_hangs = False  # the members' timeout is fixed when they meet

    def __init__(self, spec: WorkerSpec, report: KernelReport) -> None:
        super().__init__(spec)
        self._report = report
        self._own_device = report.device  # a paged attention runs where it always does
        self._used: dict[str, None] = {}  # the devices and backends so far
        self._members: list[_Rank] = []
        self._gives_up = spec.settings.timeout

    def play(self, trial: Trial, timeout: float | None) -> Outcome:
        self.ask.validate(trial.case)
        ranks, places = trial.case.get("ranks", 2), self.ask.places()
        device = "cuda" if places.gpus >= ranks else "cpu"
        if device == "cpu" and places.device == "cuda":
            return Outcome("refused", f"{ranks} ranks need as many GPUs; here: {places.gpus}")
        falls_back = device == "cpu" and places.collective and places.device is None
        if falls_back and self.spec.settings.require_hardware:
            return Outcome("refused", NO_HARDWARE)
        try:
            if len(self._members) != ranks:
                self._assemble(ranks, device, places)
            limit = self._gives_up + max(_GRACE_SECONDS, self._gives_up / 4)
            outcomes = self._together(lambda member: member.run(trial, limit), _is_fatal)
        except BaseException:
            self.reset()
            raise
        self.history.append(trial.case)
        self.printed = "\n".join(
            f"rank {rank}: {line}"
            for rank, member in enumerate(self._members)
            for line in member.printed.splitlines()
        )
        if len(outcomes) < ranks or not all(map(_returned, outcomes.values())):
            self.reset()
        return _verdict(outcomes, self._gives_up)

    def reset(self) -> None:
        self.history = []
        while self._members:
            self._members.pop().close()

    def close(self) -> None:
        self.reset()
        super().close()

    def _assemble(self, ranks: int, device: str, places: Places) -> None:
        self.reset()
        self._used[f"{self._own_device or places.names[device]} with {_BACKENDS[device]}"] = None
        self._report.device = ", and ".join(self._used)
        settings = self.spec.settings
        on_cpu = device == "cpu" if places.collective else self.spec.on_cpu
        compiles = device == "cuda" or not on_cpu
        self._gives_up = timeout = max(settings.timeout, settings.compile_timeout * compiles)
        spec = replace(self.spec, on_cpu=on_cpu)
        self._members = [_Rank(spec, device, rank) for rank in range(ranks)]
        with tempfile.TemporaryDirectory(prefix="oracle-ranks-") as folder:
            store = str(Path(folder, "store"))
            try:
                # Each has done all that is slow before any starts to wait for another.
                self._together(lambda member: member.ask.ready())
                self._together(lambda member: member.ask.join(ranks, store, timeout))
            except Lost as lost:
                raise OurError(f"the ranks could not meet: {lost}") from None

    def _together(
        self,
        act: Callable[[_Rank], Answer],
        fatal: Callable[[Answer], bool] = lambda _: False,
    ) -> dict[int, Answer]:
        """Each rank's answer. After a `fatal` one, ranks that are slow to follow are ended."""
        answers: dict[int, Answer] = {}
        with ThreadPoolExecutor(len(self._members)) as pool:
            busy = {pool.submit(act, member): rank for rank, member in enumerate(self._members)}
            try:
                while busy:
                    grace = _GRACE_SECONDS / 4 if any(map(fatal, answers.values())) else None
                    if not (done := wait(busy, grace, FIRST_COMPLETED).done):
                        break
                    answers |= {busy.pop(future): future.result() for future in done}
            finally:
                for rank in busy.values():
                    self._members[rank].dismiss()
        return dict(sorted(answers.items()))


def _waited(outcome: Outcome) -> bool:
    """Whether the rank's only fault is that a collective gave up on another."""
    return outcome.kind == "exception" and bool(_LEFT_WAITING.search(outcome.message))


def _returned(outcome: Outcome) -> bool:
    return outcome.status in ("passed", "failed") and outcome.kind not in _BAD_ENDS


def _is_fatal(outcome: Outcome) -> bool:
    """Whether this rank's end explains whatever happens to the others."""
    return not _returned(outcome) and not _waited(outcome) and outcome.kind != "hang"


def _verdict(outcomes: dict[int, Outcome], timeout: float) -> Outcome:
    """The cause, and not the ranks that it left waiting."""
    waiting = [rank for rank, each in outcomes.items() if _waited(each)]
    others = {rank: each for rank, each in outcomes.items() if rank not in waiting}
    if unjudged := [each for each in others.values() if each.status not in ("passed", "failed")]:
        return unjudged[0]
    left = f"\nThat left {_named(waiting)} waiting in a collective." if waiting else ""
    for kind in _BAD_ENDS:
        if guilty := [rank for rank, each in others.items() if each.kind == kind]:
            first = others[guilty[0]]
            facts = first.message.replace("The kernel", f"Rank {guilty[0]}", 1)
            if kind == "hang":
                facts = f"{_named(guilty).capitalize()} did not return within {timeout:g} s"
                facts += " (--timeout)."
            return replace(first, message=facts + left)
    if waiting:
        if others:
            facts = f"{_named(others).capitalize()} returned without joining a collective.{left}"
        else:
            facts = f"{_named(waiting).capitalize()} waited for each other for {timeout:g} s:"
            facts += " they are not in the same collective."
        return Outcome("failed", facts, "hang", "never-joined", outcomes[waiting[0]].trace)
    if wrong := [rank for rank, each in others.items() if each.status == "failed"]:
        facts = f"The result is wrong on {_named(wrong)}.\nRank {wrong[0]}: "
        return replace(others[wrong[0]], message=facts + others[wrong[0]].message)
    return replace(outcomes[0], share=max(each.share for each in outcomes.values()))


def _named(ranks: Iterable[int]) -> str:
    *rest, last = map(str, ranks)
    return f"ranks {', '.join(rest)} and {last}" if rest else f"rank {last}"
