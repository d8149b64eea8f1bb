"""Runs a search's cases on the original, and then the same cases on each mutant."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from oracle.core.results import Outcome, Trial
from oracle.declare import UsageError
from oracle.engine.check import planned_attempt
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import preview
from oracle.engine.worker_pool import in_order
from oracle.tools.mutants import inside
from oracle.tools.mutants.changes import Mutant, mutants

Function = tuple[str, int]  # a file, and the line where the function starts
_FIRST_CASES = 48  # a kernel that launches no Triton function in these has none
_SLOWDOWN, _LEAST_TIMEOUT = 20, 10  # an interpreted mutant hangs after this many times, or seconds


class OriginalFails(Exception):
    """Mutants of a kernel that fails would all seem to be killed."""


class Passed(NamedTuple):
    """A trial that the original passed, and the functions that it ran."""

    trial: Trial
    functions: frozenset[Function]
    seconds: float


class Fate(NamedTuple):
    """`cases` is how many were judged, and `how` is the failure's message."""

    mutant: Mutant
    status: Literal["killed", "survived", "invalid"]
    cases: int
    how: str = ""


@dataclass
class Original:
    """A kernel, and the cases of its search. The latest killer of a mutant comes first."""

    spec: WorkerSpec
    passed: list[Passed] = field(default_factory=list)

    @classmethod
    def checked(cls, spec: WorkerSpec) -> Original:
        original = cls(replace(spec, interpreted=preview(spec)[0]))
        with Worker(original.spec) as worker:
            indices = range(worker.ask.outline().total)
        for part in (indices[:_FIRST_CASES], indices[_FIRST_CASES:]):
            blocks = (functools.partial(original._try, index) for index in part)
            with contextlib.closing(in_order(original.spec, blocks, 64)) as results:
                original.passed += results
            if original.passed and not original.functions:
                break
        return original

    @property
    def functions(self) -> set[Function]:
        return {function for each in self.passed for function in each.functions}

    def _try(self, index: int, worker: Worker) -> Iterator[Passed]:
        worker.call(inside.watch_launches)
        started = time.monotonic()
        trial, outcome, *_ = planned_attempt(worker, index)
        if outcome.status == "failed":
            raise OriginalFails(outcome.message)
        functions = frozenset(worker.call(inside.launched))
        if outcome.status == "passed":
            yield Passed(trial, functions, time.monotonic() - started)

    def outcomes(self, mutant: Mutant, worker: Worker) -> Iterator[Outcome]:
        """Those of the trials that run the mutant's function, up to the first failure."""
        worker.reset()
        mutate = functools.partial(inside.mutate, file=mutant.file, text=mutant.text)
        worker.spec = replace(self.spec, before_loading=mutate)
        for each in [x for x in self.passed if (mutant.file, mutant.start) in x.functions]:
            timeout = max(_SLOWDOWN * each.seconds, _LEAST_TIMEOUT)
            outcome = worker.run(each.trial, timeout if self.spec.interpreted else None)
            if outcome.status == "failed":
                self.passed = [each, *(other for other in self.passed if other is not each)]
            yield outcome


def mutants_of(originals: list[Original]) -> list[Mutant]:
    functions = sorted({function for each in originals for function in each.functions})
    with Worker(originals[0].spec) as worker:
        texts = {file: worker.call(inside.source, file) for file, _ in functions}
    return [
        m for file, start in functions if texts[file] for m in mutants(file, texts[file], start)
    ]


def fates(originals: list[Original], found: list[Mutant]) -> Iterator[Fate]:
    """In order. A mutant survives if every kernel that runs it passes."""
    blocks = (functools.partial(_fate, originals, mutant) for mutant in found)
    with contextlib.closing(in_order(originals[0].spec, blocks, len(found))) as results:
        yield from results


def _fate(originals: list[Original], mutant: Mutant, worker: Worker) -> list[Fate]:
    cases = 0
    try:
        for outcome in (x for each in originals for x in each.outcomes(mutant, worker)):
            cases += outcome.status in ("passed", "failed")
            if outcome.status == "failed":
                # Triton raises only for code that it cannot compile, which any test would show.
                invalid = outcome.kind == "exception"
                return [Fate(mutant, "invalid" if invalid else "killed", cases, outcome.message)]
    except UsageError as error:
        return [Fate(mutant, "invalid", cases, str(error))]
    return [Fate(mutant, "survived" if cases else "invalid", cases)]
