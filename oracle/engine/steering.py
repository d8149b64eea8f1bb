"""After the plan, more cases for the paths that the kernel took least often. No torch."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from oracle.core.aim import FIRST_VARIATION
from oracle.core.results import MATCHES, KernelReport, Trial
from oracle.engine.client import Worker
from oracle.engine.search import Attempt, extra_attempt
from oracle.engine.worker_pool import WorkerPool

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service

_RARE = 50  # a path is rare if at most one case in so many takes it
_CASES_PER_PATH = 400  # of the plan, for each rare path that gets more


class Steering:
    """Counts the paths of the attempts that it is shown, in the order of the plan."""

    def __init__(self, report: KernelReport) -> None:
        self.report = report
        self._counts = Counter[str]()
        self._first: dict[str, Attempt] = {}  # to take each path

    def note(self, attempt: Attempt) -> None:
        branches = self.report.branches
        for path, taken in attempt.outcome.path.items():
            if not _is_variant(path):
                branches[path] = taken or branches.get(path, False)
            if taken and not attempt.extra and attempt.outcome.status == "passed":
                self._counts[path] += 1
                if path not in self._first:
                    self._first[path] = attempt._replace(history=[])

    def attempts(self, pool: WorkerPool, avoid: Sequence[str]) -> Iterator[Attempt]:
        """The rarest branches come first, and then the rarest values of constexpr arguments."""
        counts, cases = self._counts, self.report.cases
        rare = [path for path in counts if counts[path] * _RARE <= cases]
        rare.sort(key=lambda path: (_is_variant(path), counts[path], path))
        chosen: dict[int, str] = {}  # by the index of the case to vary
        while rare and (room := round(cases / _CASES_PER_PATH) - len(chosen)) > 0:
            blocks = [functools.partial(self._again, path) for path in rare[:room]]
            for path, calls in pool.in_order(iter(blocks), room):
                yield from (each for each in calls if each.outcome.status == "failed")
                if not calls or calls[-1].outcome.path.get(path):
                    chosen.setdefault(self._first[path].at, path)
            rare = [path for path in rare[room:] if self._first[path].at not in chosen]
        self.report.rare_paths = list(chosen.values())
        variations = [functools.partial(_variations, index, avoid) for index in chosen]
        for attempt in pool.in_order(iter(variations), max(len(chosen), 1)):
            self.note(attempt)
            yield attempt

    def _again(self, path: str, worker: Worker) -> Iterator[tuple[str, list[Attempt]]]:
        """The path, if it is worth more cases. For a branch, also two more calls of its case.

        A branch that the second does not take was only a miss in a cache of the kernel's.
        """
        first, calls = self._first[path], range(0 if _is_variant(path) else 2)
        if worker.call(_worth, first.at):
            trial = Trial(MATCHES, first.trial.case)
            yield path, [extra_attempt(worker, trial, first.at) for _ in calls]


def _is_variant(path: str) -> bool:
    """Whether it names the constexpr values of a launch. A branch is named as "file:line"."""
    return not path.rpartition(":")[2].isdigit()


def _variations(index: int, avoid: Sequence[str], worker: Worker) -> Iterator[Attempt]:
    for turn in range(worker.call(_worth, index)):
        trial = replace(worker.ask.draw(index, FIRST_VARIATION + turn, None, avoid), law=MATCHES)
        yield extra_attempt(worker, trial, index)


def _worth(service: Service, index: int) -> int:
    plan, index = service.plan.locate(index)
    return plan.variations(index)
