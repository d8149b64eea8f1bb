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
from oracle.engine.search import Attempt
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
            for path in pool.in_order(iter(blocks), room):
                chosen.setdefault(self._first[path].at, path)
            rare = [path for path in rare[room:] if self._first[path].at not in chosen]
        self.report.rare_paths = list(chosen.values())
        variations = [functools.partial(_variations, index, avoid) for index in chosen]
        for attempt in pool.in_order(iter(variations), max(len(chosen), 1)):
            self.note(attempt)
            yield attempt

    def _again(self, path: str, worker: Worker) -> Iterator[str]:
        """A miss in a cache of the kernel's depends on the worker, and is gone in a second call."""
        case = self._first[path].trial.case
        if worker.call(_worth, self._first[path].at) and (
            _is_variant(path) or worker.run(Trial(MATCHES, case, [case])).path.get(path)
        ):
            yield path


def _is_variant(path: str) -> bool:
    return not path.rpartition(":")[2].isdigit()


def _variations(index: int, avoid: Sequence[str], worker: Worker) -> Iterator[Attempt]:
    for turn in range(worker.call(_worth, index)):
        trial = replace(worker.ask.draw(index, FIRST_VARIATION + turn, None, avoid), law=MATCHES)
        history = worker.history[:]
        yield Attempt(trial, worker.run(trial), history, index, extra=True)


def _worth(service: Service, index: int) -> int:
    return service.plan.variations(index)
