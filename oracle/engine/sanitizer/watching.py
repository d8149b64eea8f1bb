"""Workers under one of compute-sanitizer's tools, each trial proved by a planted error."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace

from oracle.core.results import UNINITIALISED, Outcome, Trial
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.fork_server import ForkServer, Lost
from oracle.engine.sanitizer.reports import (
    LIBRARIES,
    OF_BARRIERS,
    Complaint,
    complaints,
    is_library,
)
from oracle.engine.settings import cores
from oracle.engine.verdict import CannotRun

_PRINT_LIMIT = 1000  # for the life of a sanitizer. One bad launch has an error for each thread
_PLANT_SECONDS = 3
_MOST_BYTES = 2**22
_COMMON = (
    *("--show-backtrace=device", "--destroy-on-device-error=kernel", "--report-api-errors=no"),
    "--max-connections=1000",
)
_LIMITED = f"--print-limit={_PRINT_LIMIT}"
_NO_LIBRARIES = f"--kernel-name-exclude=regex={LIBRARIES}"
_OPTIONS = {
    "memcheck": (_LIMITED, _NO_LIBRARIES, "--padding=256"),
    "racecheck": ("--print-limit=0", _NO_LIBRARIES, "--racecheck-num-workers=2"),
    "synccheck": (_LIMITED, _NO_LIBRARIES),
    "initcheck": (_LIMITED, "--check-api-memory-access=no"),  # it must see every kernel's writes
}


class Sanitizer(ForkServer):
    """Starting one takes seconds, so it serves one kernel after another."""

    def __init__(self, tool: str, spec: WorkerSpec) -> None:
        launcher = [program(spec), f"--tool={tool}", *_COMMON, *_OPTIONS[tool]]
        super().__init__(launcher, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, spec.settings.python)
        self.tool = tool
        self.spent = False  # it may have stopped printing
        self._printed = self._bytes_read = 0

    def until_the_plant(self, seconds: float) -> list[Complaint]:
        """What it has reported since it was last asked. Its output may lag behind the worker."""
        output, deadline = self._news(), time.monotonic() + seconds
        while "oracle_plant" not in output and time.monotonic() < deadline:
            time.sleep(0.01)
            output += self._news()
        found = complaints(output)
        self._printed += len(found)
        proved = any(each.is_planted for each in found)
        self.spent |= not proved or (self.tool != "racecheck" and self._printed > _PRINT_LIMIT / 2)
        return found

    def _news(self) -> str:
        news = os.pread(self._log.fileno(), _MOST_BYTES, self._bytes_read)
        self._bytes_read += len(news)
        return news.decode(errors="replace")


class _Shelf:
    """A run's sanitizers of one tool. Kernels that are searched side by side share a few."""

    def __init__(self) -> None:
        self.idle: list[Sanitizer] = []
        self.turns = threading.Semaphore(max(cores() // 3, 1))


_shelves: weakref.WeakKeyDictionary[ForkServer, dict[str, _Shelf]] = weakref.WeakKeyDictionary()


def program(spec: WorkerSpec) -> str:
    toolkit = f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    if spec.on_cpu:
        raise CannotRun("compute-sanitizer needs a kernel that runs on an NVIDIA GPU")
    if found := shutil.which("compute-sanitizer") or shutil.which(f"{toolkit}/compute-sanitizer"):
        return found
    raise CannotRun("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")


@contextlib.contextmanager
def watched(spec: WorkerSpec, tool: str) -> Iterator[Watched]:
    """A worker under a tool. Its sanitizer lives as long as the run's own fork server."""
    shelf = _shelves.setdefault(spec.fork_server, {}).setdefault(tool, _Shelf())
    with shelf.turns:
        try:
            sanitizer = shelf.idle.pop()
        except IndexError:
            sanitizer = spec.fork_server.companions.enter_context(Sanitizer(tool, spec))
        try:
            with Watched(spec, sanitizer) as worker:
                yield worker
        except BaseException:
            sanitizer.spent = True  # it may yet print something of this kernel
            raise
        finally:
            if sanitizer.spent:
                sanitizer.close()
            else:
                shelf.idle.append(sanitizer)


class Watched(Worker):
    """The outcome of a trial is the tool's complaint, if it has one that counts."""

    def __init__(self, spec: WorkerSpec, sanitizer: Sanitizer) -> None:
        super().__init__(replace(spec, fork_server=sanitizer))
        self.sanitizer = sanitizer
        self._plain = Worker(spec)
        self.harmless: list[str] = []  # the places of reads that no result depends on

    def run(self, trial: Trial, timeout: float | None = None, lifted: str | None = None) -> Outcome:
        """Raises `CannotRun` if the tool's silence proves nothing."""
        if self.harmless and self.sanitizer.spent:
            return self._by_fresh_memory_alone(trial)
        tool, outcome = self.sanitizer.tool, super().run(trial, timeout, lifted)
        with contextlib.suppress(Lost):
            self.ask.plant(tool)
        found = self.sanitizer.until_the_plant(_PLANT_SECONDS)
        for complaint in filter(self._concerns_the_kernel, found):
            if tool != "initcheck" or self._depends_on_stale_memory(outcome.pin(trial)):
                return replace(complaint.outcome(tool), configurations=outcome.configurations)
            self.harmless.append(complaint.where)
            return outcome
        if outcome.kind in ("exception", "crash", "hang") and self._passes_unwatched(trial):
            raise CannotRun(f"it does not run under {tool}. {outcome.message}")
        if outcome.status == "passed" and not any(each.is_planted for each in found):
            flooded = any(each.kernel for each in found)
            said = f": {found[0].lines[0]}" if found else ""
            raise CannotRun(
                f"{tool} was drowned in reports that are no fault"
                if flooded
                else f"{tool} did not notice a planted error on this device{said}"
            )
        return outcome

    def dismiss(self) -> None:
        self._plain.dismiss()
        super().dismiss()

    def __exit__(self, raised: type[BaseException] | None, *rest: object) -> None:
        self._plain.close()
        super().__exit__(raised, *rest)

    def _by_fresh_memory_alone(self, trial: Trial) -> Outcome:
        """Harmless reads have used up what initcheck may print, so its second test is left."""
        if not self._depends_on_stale_memory(trial):
            return self._plain.run(trial)
        facts = "The result changes with what unwritten memory holds."
        trace = f"initcheck reported such a read in {self.harmless[0]}, in an earlier case."
        return Outcome("failed", facts, "wrong value", UNINITIALISED, trace)

    def _concerns_the_kernel(self, complaint: Complaint) -> bool:
        """Triton's compiler alone places shared memory and barriers, so those are not judged."""
        name = complaint.kernel
        if not name or complaint.is_planted or is_library(name):
            return False
        triton = self.ask.triton_kernels() if self.sanitizer.tool in OF_BARRIERS else set()
        return not (triton and (name in triton or ".py:" in complaint.where))

    def _passes_unwatched(self, trial: Trial) -> bool:
        """A tool slows a kernel down, and takes registers and room that it may count on."""
        return self._plain.run(trial).status == "passed"

    def _depends_on_stale_memory(self, trial: Trial) -> bool:
        """A right kernel may load what is unwritten, and mask it afterwards."""
        seen = self._plain.extra(lambda: self._plain.ask.variation(trial, 6, 0))
        return bool(seen and seen.follows_memory)
