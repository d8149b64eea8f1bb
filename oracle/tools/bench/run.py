"""One benchmark, from the targets to the means. Kernels are checked together and timed alone."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from oracle.core.results import Recipe
from oracle.core.workloads import Task
from oracle.declare import UsageError
from oracle.engine.finder import KernelFinder
from oracle.engine.run import session
from oracle.engine.settings import Settings
from oracle.report.files import Folder
from oracle.report.timings import Benchmark, Ceilings, Shape
from oracle.tools.bench import figures
from oracle.tools.bench.client import BenchClient, Entry
from oracle.tools.bench.request import Request

Entries = dict[Task, dict[BenchClient, Entry]]
_AT_ONCE = 12  # tasks whose inputs are stored between the check and the timing


def bench(
    targets: Sequence[str],
    peers: Sequence[str],
    request: Request,
    settings: Settings,
    folder: Folder,
    on_shape: Callable[[Shape], None],
) -> Benchmark:
    """Ctrl-C gives what was measured by then."""
    benchmark = Benchmark()
    with (  # the session ends first, and its workers with it, which frees the threads
        tempfile.TemporaryDirectory(prefix="oracle-bench-") as store,
        contextlib.ExitStack() as workers,
        ThreadPoolExecutor(settings.workers) as threads,
        session(settings) as (report, finder),
    ):
        run = _Run(benchmark, finder, threads, workers, folder, store)
        entries = run.enter(run.entrants(targets, peers, request), request)
        tasks = iter(entries.items())
        while some := dict(itertools.islice(tasks, _AT_ONCE)):
            run.check(some)
            for task, row in some.items():
                on_shape(run.time(task, row))
            for file in Path(store).iterdir():
                file.unlink()
    shared = ("oracle", "started", "environment", "interrupted", "errors", "seconds")
    facts = {name: getattr(report, name) for name in shared}
    return replace(benchmark, means=figures.means(benchmark.shapes), **facts)


@dataclass
class _Run:
    benchmark: Benchmark
    finder: KernelFinder
    threads: ThreadPoolExecutor
    workers: contextlib.ExitStack
    folder: Folder
    store: str  # where the workers keep the inputs that they share

    def entrants(
        self, targets: Sequence[str], peers: Sequence[str], request: Request
    ) -> list[BenchClient]:
        """The kernels that load. No target means our own."""
        self.finder.environment  # noqa: B018 (asked once, and not by every thread)
        specs: list[tuple[list[str], str | None]]
        specs = [([each], None) for each in targets] or [([], None)]
        specs += [([each], each) for each in peers]
        found: dict[tuple[str, str, str | None], BenchClient] = {}
        ops: list[str] = []
        searched = self.threads.map(self.finder.candidates, [each for each, _ in specs])
        for candidates, (_, peer) in zip(searched, specs, strict=True):
            for candidate in candidates:
                report = candidate.report
                if report.verdict == "load_error" or not report.siblings:
                    label = ":".join(filter(None, (report.target, report.name)))
                    self.benchmark.not_loaded[label] = str(report.reason)
                    continue
                ops.append(report.op or report.siblings[report.name])
                if request.op in (None, ops[-1]):
                    entrant = BenchClient(candidate, peer, self.folder, self.store)
                    found[report.target, report.name, peer] = entrant
        for worker in filter(None, (each.worker for each in found.values())):
            self.workers.callback(worker.reset)
        if not self.benchmark.not_loaded:  # such a target may be the one that defines the op
            request.check_names(ops)
        return list(found.values())

    def enter(self, entrants: list[BenchClient], request: Request) -> Entries:
        """The tasks that a target takes, each with every kernel that has its op."""
        ours = [each for each in entrants if not each.peer]
        on_cpu = all(each.device == "cpu" for each in ours if each.worker)
        declared = dict(
            zip(entrants, self.threads.map(BenchClient.declared, entrants), strict=True)
        )
        tasks = request.tasks([declared[each] for each in ours], on_cpu)
        if not tasks and not self.benchmark.not_loaded:
            ops = ", ".join(sorted({each.op for each in ours})) or "none"
            raise UsageError(
                f"the targets have no kernel for these shapes and models. Their ops: {ops}."
                " docs/bench.md lists the ops of each work; only deepseek takes mla_attention"
            )
        entries = {
            task: {each: each.enter(task) for each in entrants if each.op in task.ops}
            for task in tasks
        }
        taken = {task: row for task, row in entries.items() if not _refused(row)}
        entries = taken if taken and not request.shapes else entries
        entered = set(itertools.chain(*entries.values()))
        for each in entrants:  # of a peer's kernels, only a few are expected to be needed
            if not any(o is each or (each.peer and o.peer == each.peer) for o in entered):
                self.benchmark.left_out[f"{each.report.target}:{each.name}"] = each.op
        return entries

    def check(self, entries: Entries) -> None:
        """Every kernel at once. They start on different shapes, which each builds for the rest."""

        def check(turn: int, entrant: BenchClient) -> None:
            own = [row[entrant] for row in entries.values() if entrant in row and row[entrant].open]
            for index in range(len(own)):
                entrant.check(own[(turn + index) % len(own)])

        entrants = dict.fromkeys(itertools.chain(*entries.values()))
        list(self.threads.map(check, itertools.count(), entrants))

    def time(self, task: Task, row: dict[BenchClient, Entry]) -> Shape:
        layout = task.lay_out()
        shape = Shape(
            *(task.work.name, task.model.name, task.size_in_words, layout.description),
            *(layout.bytes, layout.flops, _without_lengths(layout.cases[-1])),
            [entry.timing for entry in row.values()],
        )
        self.benchmark.shapes.append(shape)
        for entrant, entry in row.items():
            if entry.open:
                entrant.time(entry)
            if entry.timing.microseconds:
                self._measure_ceilings(entrant, task.dtype)
        figures.compare(shape, self.benchmark.ceilings)
        return shape

    def _measure_ceilings(self, entrant: BenchClient, dtype: str) -> None:
        """Once for each device and dtype."""
        device, found = str(entrant.report.device), self.benchmark.ceilings
        known = next((each for each in found if each.device == device), None)
        if not (known and dtype in known.teraflops) and (rates := entrant.ceilings(dtype)):
            gigabytes, teraflops = map(figures.rounded, rates)
            if not known:
                found.append(known := Ceilings(device, gigabytes))
            known.teraflops[dtype] = teraflops


def _refused(row: dict[BenchClient, Entry]) -> bool:
    return all(entry.timing.status == "refused" for each, entry in row.items() if not each.peer)


def _without_lengths(case: Recipe) -> Recipe:
    """The size says them."""
    return {name: value for name, value in case.items() if not name.endswith("_lens")}
