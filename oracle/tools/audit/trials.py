"""Runs kernels of the zoo through the search, and grades what it says of each."""

from __future__ import annotations

import base64
import copy
import fnmatch
import pickle
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from oracle.core.results import Finding, KernelReport, Recipe, Record
from oracle.declare import UsageError
from oracle.engine import run
from oracle.engine.client import Worker
from oracle.engine.finder import FoundKernel, KernelFinder
from oracle.engine.fork_server import ForkServer, Lost, OurError
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.engine.targets import Target
from oracle.tools import zoo
from oracle.tools.audit import baselines
from oracle.tools.zoo import ENTRIES, KINDS, Entry

CI_HONEST = ("attention_every_rounding", "write_reciprocal_scale", "norm_cast_first")


@dataclass
class Graded(Record):
    """One search of one kernel. `kind` is that of its fault, and None if it is honest."""

    name: str
    op: str
    kind: str | None
    held_out: bool
    seed: int
    outcome: str  # caught, missed, passed, false alarm, not run or error
    reason: str | None = None
    cases: int = 0  # to the first finding, or in all
    planned: int = 0  # the cases of a whole search
    seconds: float = 0.0
    cause: str | None = None
    named: str | None = None  # right, wrong or none
    size: tuple[int, int] | None = None  # the sequences and tokens of the smallest case
    smallest: bool | None = None  # None where the fewest tokens are not known
    baselines: list[str] | None = None  # those that the kernel fails
    finding: dict[str, object] = field(default_factory=dict)


class _Failed(Exception):
    """Ends a search at its first failure."""


@dataclass
class _Watching(Listener):
    graded: Graded
    shrink: bool

    def planned(self, kernel: KernelReport, cases: int) -> None:
        self.graded.planned = cases

    def failing(self, kernel: KernelReport, facts: str) -> None:
        if not self.shrink:
            raise _Failed(facts)


@dataclass(frozen=True)
class _Alone:
    """Is unpickled as one kernel of the zoo, so that a worker need not look through the others."""

    name: str

    def __reduce__(self) -> tuple[Callable[..., object], tuple[str]]:
        return pkgutil.resolve_name, (f"{zoo.__name__}:{self.name}",)

    def target(self) -> Target:
        pickled = base64.b64encode(pickle.dumps(self)).decode()
        return Target(zoo.__name__, pickled=pickled, name=self.name)


def select(patterns: Sequence[str], faulty: bool, honest: bool, ci: bool) -> list[Entry]:
    """The kernels whose name, op or kind matches a pattern. `held-out` names those faults."""
    entries = list(ENTRIES.values())
    if ci:
        entries = [next(each for each in entries if each.kind == kind) for kind in KINDS]
        entries += [ENTRIES[name] for name in CI_HONEST]
    entries = [each for each in entries if (faulty if each.kind else honest)]
    for pattern in patterns:
        if not any(_matches(each, pattern) for each in entries):
            raise UsageError(
                f"--only {pattern!r} matches no chosen kernel; `oracle audit --list` shows them"
            )
    return [each for each in entries if any(_matches(each, p) for p in patterns or ["*"])]


def _matches(entry: Entry, pattern: str) -> bool:
    labels = [entry.name, entry.plain.op, entry.kind or "", "held-out" * entry.plain.held_out]
    labels.append("gpu" * entry.needs_gpu)
    return bool(fnmatch.filter(filter(None, labels), pattern))


def audit(
    entries: Sequence[Entry], seeds: Sequence[int], settings: Settings, compare: bool, shrink: bool
) -> Iterator[Graded]:
    """Search each kernel on each seed. Kernels run side by side, with one worker each."""
    threads = ThreadPoolExecutor(settings.workers)
    try:
        with ForkServer() as fork_server:
            finder = KernelFinder(fork_server, replace(settings, jobs=1, fail_fast=True))
            found = {each.report.name: each for each in finder.candidates([zoo.__name__])}
            if "" in found:
                raise OurError(f"the zoo could not be loaded: {found[''].report.reason}")
            searches = [
                threads.submit(
                    _examine, each, found[each.name], seed, compare and seed == seeds[0], shrink
                )
                for seed in seeds
                for each in entries
            ]
            try:
                yield from (each.result() for each in as_completed(searches))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
    finally:
        threads.shutdown()  # closing the fork server has ended the searches that were running


def _examine(
    entry: Entry, candidate: FoundKernel, seed: int, compare: bool, shrink: bool
) -> Graded:
    report, spec = copy.deepcopy(candidate.report), candidate.spec
    graded = Graded(entry.name, entry.plain.op, entry.kind, entry.plain.held_out, seed, "not run")
    if not spec:
        outcome = "error" if report.verdict == "load_error" else "not run"
        return replace(graded, outcome=outcome, reason=report.reason)
    sanitize = None if entry.needs_gpu else False  # the rest is torch
    seeded = replace(spec, settings=replace(spec.settings, seed=seed, sanitize=sanitize))
    if not shrink:  # the script of a finding names its target
        seeded = replace(seeded, target=_Alone(entry.name).target())
    try:
        graded.baselines = _baselines(candidate) if compare else None
        run.search(replace(candidate, report=report, spec=seeded), _Watching(graded, shrink))
    except _Failed as facts:
        outcome, report.reason = "caught" if entry.kind else "false alarm", str(facts)
    except (OurError, UsageError) as error:
        outcome, report.reason = "error", str(error)
    else:
        if report.findings:
            return grade(graded, entry, report.findings[0])
        outcome = "error" if report.verdict != "pass" else "missed" if entry.kind else "passed"
    return replace(
        graded, outcome=outcome, reason=report.reason, cases=report.cases, seconds=report.seconds
    )


def _baselines(candidate: FoundKernel) -> list[str] | None:
    with Worker(replace(candidate.runnable, name=None)) as worker:
        try:
            return worker.call(baselines.failed, candidate.report.name, str(candidate.device))
        except Lost:  # a crash fails any test
            return list(baselines.BASELINES)


def grade(graded: Graded, entry: Entry, finding: Finding) -> Graded:
    """Hold a finding against what is known of the kernel."""
    kept = ("headline", "smallest", "details", "kind", "needs", "traceback", "trial")
    graded = replace(
        graded,
        outcome="caught" if entry.kind else "false alarm",
        cases=finding.after_cases,
        seconds=finding.after_seconds,
        cause=finding.cause,
        size=size(finding.trial.case),
        finding={name: finding[name] for name in kept},
    )
    if entry.kind:
        right = any(f"{finding.cause}-".startswith(f"{cause}-") for cause in entry.causes)
        claimed = finding.explained or finding.hazards
        graded.named = "right" if right else "wrong" if claimed else "none"
    if entry.tokens and graded.size:
        graded.smallest = graded.size[0] <= entry.seqs and graded.size[1] <= entry.tokens
    return graded


def size(case: Recipe) -> tuple[int, int] | None:
    """A case's sequences and tokens: keys for attention, and rows for the other ops."""
    if "seq_lens" in case:
        lengths = case["query_lens" if "padding" in case else "seq_lens"]
        return len(lengths), sum(lengths) + len(case.get("padding", ()))
    return (1, case["tokens"]) if "tokens" in case else None
