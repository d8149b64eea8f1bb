"""One worker for each rank. They run a trial together, and what goes wrong names a rank."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from oracle.core.results import Outcome, Trial
from oracle.engine.fork_server import Lost, OurError
from oracle.engine.subject import WorkerSpec
from oracle.scenarios.player import Player

Answer = TypeVar("Answer")

SERVICE = f"{__package__}.service"
_GRACE_SECONDS = 2.0
_BAD_ENDS = ("crash", "exception", "hang")  # the likeliest cause first
_LEFT_WAITING = re.compile(
    r"Timed out waiting|Connection (closed|reset) by peer|Broken pipe|timeout caused pair closure"
    r"|collective operation timeout|remote process exited"
)


class Team:
    """Starts its processes on the first trial, and again after anything but a clean return.

    A collective gives up after `timeout` seconds. A rank that then still runs is stuck elsewhere.
    """

    def __init__(self, subject: WorkerSpec, ranks: int, device: str, timeout: float) -> None:
        self.subject = subject
        self.ranks = ranks
        self.device = device
        self.timeout = timeout
        self.printed = ""  # in the last trial
        self._players: list[Player] = []

    def run(self, trial: Trial) -> Outcome:
        patience = self.timeout + max(_GRACE_SECONDS, self.timeout / 4)
        try:
            if not self._players:
                self._assemble()
            outcomes = self._together(lambda _, player: player.run(trial, patience), _is_fatal)
        except BaseException:
            self.disband()
            raise
        self.printed = "\n".join(
            f"rank {rank}: {line}"
            for rank, player in enumerate(self._players)
            for line in player.printed.splitlines()
        )
        if len(outcomes) < self.ranks or not all(map(_returned, outcomes.values())):
            self.disband()
        return _verdict(outcomes, self.timeout)

    def disband(self) -> None:
        while self._players:
            self._players.pop().reset()

    def _assemble(self) -> None:
        context = {"name": self.subject.name, "device": self.device, "timeout": self.timeout}
        self._players = [Player(self.subject, SERVICE, **context) for _ in range(self.ranks)]
        with tempfile.TemporaryDirectory(prefix="oracle-ranks-") as folder:
            meeting: dict[str, Any] = {"ranks": self.ranks, "store": str(Path(folder, "store"))}
            try:
                self._together(lambda rank, player: player.ask("ready", rank=rank))
                self._together(lambda rank, player: player.ask("join", rank=rank, **meeting))
            except Lost as lost:
                raise OurError(f"the ranks could not meet: {lost}") from None

    def _together(
        self,
        act: Callable[[int, Player], Answer],
        fatal: Callable[[Answer], bool] = lambda _: False,
    ) -> dict[int, Answer]:
        """Each rank's answer. After a `fatal` one, ranks that are slow to follow are ended."""
        answers: dict[int, Answer] = {}
        with ThreadPoolExecutor(self.ranks) as pool:
            busy = {pool.submit(act, *pair): pair[0] for pair in enumerate(self._players)}
            try:
                while busy:
                    grace = _GRACE_SECONDS / 4 if any(map(fatal, answers.values())) else None
                    if not (done := wait(busy, grace, FIRST_COMPLETED).done):
                        break
                    answers |= {busy.pop(future): future.result() for future in done}
            finally:
                for rank in busy.values():
                    self._players[rank].dismiss()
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
