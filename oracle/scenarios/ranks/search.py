"""Finds what can run on several ranks, and tries it on groups of each size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from oracle.core.results import Finding, Outcome, Trial
from oracle.core.sizes import counted
from oracle.declare import UsageError
from oracle.engine.listener import Listener
from oracle.engine.settings import EFFORTS
from oracle.engine.survey import FoundKernel, Survey
from oracle.engine.verdict import NO_HARDWARE
from oracle.scenarios.player import Failure, Player
from oracle.scenarios.ranks.team import SERVICE, Team
from oracle.scenarios.ranks.terms import EMPTY_RANK, LAW, MAX_RANKS, SIZES, UNEVEN
from oracle.scenarios.search import Search, renamed

OURS = f"{__package__}.own"
_BACKENDS = {"cpu": "gloo", "cuda": "NCCL"}
_CASES_PER_LENGTH = 50  # of an effort's, for each random length on each group


def checked_sizes(sizes: Sequence[int]) -> list[int]:
    for size in sizes:
        if type(size) is not int or not 2 <= size <= MAX_RANKS:
            raise UsageError(f"ranks must be from 2 to {MAX_RANKS}; got {size!r}")
    return sorted(set(sizes or SIZES))


def searches(
    survey: Survey, specs: Iterable[Any], listener: Listener, sizes: Sequence[int]
) -> list[Search | FoundKernel]:
    """A target's collectives or, if it has none, its attention inside our own collective."""
    found = survey.candidates(list(specs) or [OURS])
    broken = [c for c in found if c.report.op is None and c.report.verdict == "load_error"]
    chosen = [c for c in found if c.report.op is None and c not in broken]
    for each in chosen:  # the survey knows of a collective only its name
        subject = replace(survey.subject, target=each.target, name=each.report.name)
        each.subject = replace(subject, on_cpu=not survey.environment["accelerator"])
    covered = {each.target.label for each in chosen}
    chosen += [
        renamed(each, each.report.name, "cp_attention")
        for each in found
        if each.report.op == "paged_attention" and each.target.label not in covered
    ]
    if not chosen and not broken:
        raise UsageError(
            "these targets have nothing to run on ranks; decorate a function with"
            ' @oracle.kernel("cp_attention"), "cp_all_gather" or "paged_attention"'
        )
    return [*broken, *(RanksSearch(c, listener, sizes) if c.subject else c for c in chosen)]


class RanksSearch(Search):
    """Small groups before large ones, and few tokens before many."""

    optional_goals = (UNEVEN, EMPTY_RANK)

    def __init__(self, candidate: FoundKernel, listener: Listener, sizes: Sequence[int]) -> None:
        assert candidate.subject
        clerk = Player(candidate.subject, SERVICE, name=candidate.report.name)
        super().__init__(candidate, clerk, listener)
        self.subject = candidate.subject
        self.sizes = sizes
        self._team: Team | None = None
        self._places: dict[str, None] = {}
        self._outline: dict[str, Any] = {}
        self._kernel_device = candidate.report.device  # a paged attention runs where it always does

    def explore(self) -> None:
        report, count = self.report, EFFORTS[self.settings.effort].cases // _CASES_PER_LENGTH
        self._introduce()
        report.not_reached = [*(counted(n, "rank") for n in self.sizes), *self._outline["goals"]]
        seed = self.settings.seed
        plans = [self.clerk.ask("draw", ranks=n, seed=seed, count=count) for n in self.sizes]
        self.listener.planned(report, sum(map(len, plans)))
        for plan in plans:
            self.earlier.clear()
            for index, case in enumerate(plan):
                if report.mode != "interpreted" or index < len(plan) / 3:
                    self.check(Trial(LAW, case))
                self.listener.advanced(report)

    def replay(self, trial: Trial) -> None:
        self._introduce()
        for case in (*trial.before, trial.case):  # refuses one that is damaged
            self.clerk.ask("describe", case=case)
        super().replay(trial)

    def attempt(self, trial: Trial, patience: float | None = None) -> Outcome:
        ranks, outline = trial.case.get("ranks", SIZES[0]), self._outline
        device = "cuda" if outline["gpus"] >= ranks else "cpu"
        if device == "cpu" and outline["device"] == "cuda":
            return Outcome("refused", f"{ranks} ranks need as many GPUs; here: {outline['gpus']}")
        falls_back = device == "cpu" and outline["collective"] and outline["device"] is None
        if falls_back and self.settings.require_hardware:
            return Outcome("refused", NO_HARDWARE)
        if not self._team or self._team.ranks != ranks:
            self.reset()
            self._team = self._new_team(ranks, device)
        return self._team.run(trial)

    def printed(self) -> str:
        return self._team.printed if self._team else ""

    def reset(self) -> None:
        if self._team:
            self._team.disband()

    def investigate(self, failure: Failure) -> Finding:
        """Each try of a hang would cost the timeout, and the cases come smallest first."""
        if failure.outcome.kind == "hang":
            return self.explain(failure)
        return super().investigate(failure)

    def _introduce(self) -> None:
        self._outline = outline = self.clerk.ask("outline")
        report = self.report
        report.op, report.waived = outline["op"], outline["waived"]
        report.mode, report.untested = "hardware", outline["untested"]

    def _new_team(self, ranks: int, device: str) -> Team:
        where = self._kernel_device or self._outline["names"][device]
        self._places[f"{where} with {_BACKENDS[device]}"] = None
        self.report.device = ", and ".join(self._places)
        on_cpu = device == "cpu" if self._outline["collective"] else self.subject.on_cpu
        compiles = device == "cuda" or not on_cpu
        timeout = max(self.settings.timeout, self.settings.compile_timeout * compiles)
        return Team(replace(self.subject, on_cpu=on_cpu), ranks, device, timeout)
