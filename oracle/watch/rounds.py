"""A check that is run again and again, and keeps from each round what still holds."""

from __future__ import annotations

import contextlib
import copy
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from oracle.core import digests
from oracle.core.results import KernelReport, Mode, Outcome, Report
from oracle.engine import run
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import Focus, FoundKernel, KernelFinder
from oracle.engine.fork_server import ForkServer, interrupting
from oracle.engine.listener import Listener
from oracle.engine.messages import Environment
from oracle.engine.settings import Settings
from oracle.engine.targets import Target, resolve
from oracle.report.digests import stale
from oracle.watch import files
from oracle.watch.changes import POLL_SECONDS, Changes, Stamp, contents, stamp
from oracle.watch.saved import rerun

Key = tuple[str, str]  # a kernel's target and name


class Viewer(Listener):
    """Is told of a round. What it is told may be stale: it asks `Rounds.is_current` first."""

    def reran(self, kernel: KernelReport, case: str, outcome: Outcome) -> None:
        """A saved failure has been run again."""

    def kept(self, kernel: KernelReport) -> None:
        """The kernel's sources have not changed, so its verdict stands."""


class Rounds:
    """Holds the fork server warm. A save ends the round that is running."""

    def __init__(self, targets: Sequence[str], settings: Settings, out: Path) -> None:
        self.changes = Changes()
        self._targets, self._settings, self._out = targets, settings, out
        self._fork_server = ForkServer(python=settings.python)
        self._environment: Environment | None = None
        self._basis: dict[Path, Stamp] = {}  # the files that all that is kept depends on
        self._loaded: dict[Target, list[FoundKernel]] = {}
        self._verdicts: dict[Key, KernelReport] = {}
        self._modes: dict[Key, Mode | None] = {}
        self._written: set[Path] = set()

    def check(self, viewer: Viewer, focus: Focus) -> Report:
        """One round. If `changes` has seen any by its end, the report is about nothing."""
        settings, deadline = self._settings, time.monotonic() + self._settings.seconds
        self._prepare()
        with (
            self._until_a_save(),
            run.session(settings, focus.scope, focus, self._fork_server) as (report, plain),
        ):
            finder = self._finder(focus, report)
            plain.environment = finder.environment
            kernels = [self._kept(x, report, viewer) for x in finder.candidates(self._targets)]
            for kernel in kernels:
                self.note(kernel.report)
            if not self.changes.seen():
                self._loaded = finder.loaded
            for kernel in kernels:
                if kernel.spec and (trials := viewer.earlier(kernel.report)):
                    for each in rerun(kernel, trials, self._modes.get(_key(kernel.report))):
                        viewer.reran(kernel.report, *each)
            run.search_all(kernels, report, settings, viewer, deadline)
        focus.conclude(report)
        if report.errors:  # of our own, such as a fork server that was killed
            self._start_afresh()
        return report

    def note(self, kernel: KernelReport) -> None:
        """Watch the files that the kernel has turned out to be made of."""
        sources = dict(kernel.sources)
        self._written.update(files.written_by(sources))
        self.changes.forget(self._written)
        self.changes.add({*files.read_by(sources), *files.named_by(kernel)} - self._written)
        if files.has_unknown_sources(kernel):
            place = Path(kernel.target).expanduser()
            folder = place.parent if place.is_file() else Path.cwd()
            self.changes.add(set(files.nearby(folder, self._out)) - self._written, contents)

    def is_current(self, kernel: KernelReport) -> bool:
        """Whether all that this round has learnt is about the files as they are now."""
        self.note(kernel)
        return not self.changes.seen()

    def keep(self, kernel: KernelReport, report: Report) -> None:
        """A current verdict stands for as long as the kernel's sources do."""
        whole = kernel.verdict in ("pass", "fail") and not (report.interrupted or report.errors)
        self._modes[_key(kernel)] = kernel.mode
        if whole and not files.has_unknown_sources(kernel):
            self._verdicts[_key(kernel)] = copy.deepcopy(kernel)

    def close(self) -> None:
        self._fork_server.close()

    def _prepare(self) -> None:
        if any(stamp(path) != before for path, before in self._basis.items()):
            self._start_afresh()
        self.changes.add(given := list(files.given_by(self._settings)))
        self._basis |= {path: stamp(path) for path in given}
        for name in self._targets:
            targets = resolve(name)
            if (folder := Path(name.removesuffix(f":{targets[0].name}")).expanduser()).is_dir():
                self.changes.add(filter(Path.is_dir, files.nearby(folder, self._out)), contents)
            own = (Path(each.file) for each in targets if each.file)
            self.changes.add(path for path in own if not path.is_dir())

    def _start_afresh(self) -> None:
        self._fork_server.close()
        self._fork_server = ForkServer(python=self._settings.python)
        self._environment, self._basis, self._loaded, self._verdicts = None, {}, {}, {}

    def _finder(self, focus: Focus, report: Report) -> _Finder:
        finder = _Finder(self._fork_server, self._settings, focus)
        if not self._environment:
            with Worker(WorkerSpec(self._fork_server, self._settings)) as worker:
                self._basis |= {x: stamp(x) for x in map(Path, worker.call(files.imported))}
                self._environment = worker.ask.environment()
        finder.environment = self._environment
        self._loaded = {
            target: kernels
            for target, kernels in self._loaded.items()
            if all(each.spec and _holds(each.report, report) for each in kernels)
        }
        finder.loaded = dict(self._loaded)
        return finder

    def _kept(self, kernel: FoundKernel, report: Report, viewer: Viewer) -> FoundKernel:
        """The kernel with its verdict, if that stands."""
        earlier = self._verdicts.get(_key(kernel.report))
        if not (earlier and kernel.spec and _holds(earlier, report)):
            return kernel
        sources = {x: y for x, y in earlier.sources.items() if not x.startswith(digests.BESIDE)}
        viewer.kept(own := replace(earlier, sources=sources | kernel.report.sources))
        return replace(kernel, report=own, spec=None)

    @contextlib.contextmanager
    def _until_a_save(self) -> Iterator[None]:
        over = threading.Event()

        def look_out() -> None:
            while not self.changes.seen():
                if over.wait(POLL_SECONDS):
                    return
            self.changes.settle()  # a worker's own build is left to finish its file
            with interrupting():
                over.wait()

        (lookout := threading.Thread(target=look_out, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            lookout.join()


class _Finder(KernelFinder):
    """Loads only the targets that are not in `loaded`, and adds them."""

    loaded: dict[Target, list[FoundKernel]]

    def _of(self, target: Target) -> list[FoundKernel]:
        if not self.loaded.get(target):
            self.loaded[target] = super()._of(target)
        kernels = self.loaded[target]
        return [replace(x, target=target, report=copy.deepcopy(x.report)) for x in kernels]


def _holds(kernel: KernelReport, report: Report) -> bool:
    checks = {digests.OP + kernel.op: digests.of_op(kernel.op)} if kernel.op else {}
    return not stale(report, replace(kernel, sources=checks | kernel.sources), Path.cwd())


def _key(kernel: KernelReport) -> Key:
    return kernel.target, kernel.name
