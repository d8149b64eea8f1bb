"""Finds out which kernels the targets hold, and how each of them would run here."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from oracle.core import digests
from oracle.core.results import COMPILES, KernelReport, Report
from oracle.declare import UsageError, choose
from oracle.engine.client import Keeper, Worker, WorkerSpec
from oracle.engine.fork_server import ForkServer
from oracle.engine.known import Known
from oracle.engine.messages import Contents, Environment, Inspected
from oracle.engine.search import mode_of
from oracle.engine.settings import Settings
from oracle.engine.targets import Target, ours, resolve
from oracle.engine.verdict import NO_HARDWARE, give
from oracle.engine.worker_pool import in_threads
from oracle.runtimes.stand_ins.device import HINT
from oracle.trace.files import NOT_RUN

if TYPE_CHECKING:
    from oracle.engine.worker.plan import Planner


@dataclass
class FoundKernel:
    """A kernel, or a target that gave none. Without a `spec` it cannot run: see its report."""

    report: KernelReport
    target: Target
    spec: WorkerSpec | None = None
    device: str | None = None
    arguments: Sequence[str] = ()  # that the kernel names

    @property
    def runnable(self) -> WorkerSpec:
        """The spec of a kernel that is known to have one."""
        assert self.spec
        return self.spec


@dataclass(frozen=True)
class Focus:
    """Narrows a run to something other than the whole plan, which `scope` says in words."""

    scope: str | None = None
    planner: Planner | None = None
    keeper: Keeper | None = None

    def choose(self, kernels: list[FoundKernel], spec: WorkerSpec) -> list[FoundKernel]:
        """The kernels that the run concerns. `spec` is for a worker without a target."""
        return kernels

    def conclude(self, report: Report) -> None:
        """Add what only the whole run can tell, such as the layers that were covered."""


def concerned(
    kernels: list[FoundKernel], reasons: list[str | None], *, served: bool = True
) -> list[FoundKernel]:
    """Leave out the kernels that have a reason, provided that the others give a verdict.

    If they do not, or if such a kernel was asked for by name, it is reported as not run.
    """
    served, kept = served and None in reasons, []
    for each, reason in zip(kernels, reasons, strict=True):
        if reason and each.report.verdict != "load_error":
            if served and not each.target.name:
                continue
            each.spec, each.report.reason = None, reason
        kept.append(each)
    return kept


class KernelFinder:
    def __init__(
        self, fork_server: ForkServer, settings: Settings, focus: Focus | None = None
    ) -> None:
        self.settings = settings
        self.focus = focus = focus or Focus()
        known = Known(settings.known)
        self.spec = WorkerSpec(
            fork_server, settings, known=known, planner=focus.planner, keeper=focus.keeper
        )

    @cached_property
    def environment(self) -> Environment:
        with Worker(self.spec) as worker:
            return worker.ask.environment()

    def candidates(self, targets: Iterable[object]) -> list[FoundKernel]:
        """The kernels of these targets. No target means those of ours that run here."""
        op = self.settings.op
        if groups := list(map(resolve, targets)):
            loaded = iter(self._of_each([target for group in groups for target in group]))
            found = [kernel for group in groups for kernel in self._of_group(group, loaded)]
        else:
            built_in = self._of_each(ours())
            running = [x for group in filter(self._runs, built_in) for x in group if x.spec]
            found = running or [each for group in built_in for each in group]
        unique = {
            (x.target.file, x.target.label, x.report.name, x.target.pickled): x for x in found
        }
        present = sorted({str(each.report.op) for each in found})
        if op and all(each.report.op for each in found):
            choose("op", op, sorted({*self.environment.ops, *present}))
        chosen = [each for each in unique.values() if not op or each.report.op in (op, None)]
        if not chosen:
            have = ", ".join(present)
            raise UsageError(f"no kernel of these targets computes {op}; they have: {have}")
        return self.focus.choose(chosen, self.spec)

    def _runs(self, group: list[FoundKernel]) -> bool:
        """Whether a target of ours runs here, or has only to compile."""
        spec = next((each.spec for each in group if each.spec), None)
        if not spec or self.settings.compile_only or not spec.on_cpu:
            return bool(spec)
        return preview(spec)[1] != [COMPILES]

    def _of_each(self, targets: list[Target]) -> list[list[FoundKernel]]:
        """Several at once, since a target takes seconds to load."""
        _ = self.environment  # now, or each thread would ask for it
        return in_threads(self._of, targets, self.settings.workers)

    def _of_group(
        self, group: list[Target], loaded: Iterator[list[FoundKernel]]
    ) -> list[FoundKernel]:
        found = [kernel for _ in group for kernel in next(loaded)]
        if group[0].may_be_empty and not group[0].name:
            _list_folder(group, found)
        reason = "no file in its folder has such a kernel; decorate one with @oracle.kernel(OP)"
        return found or [self._unloadable(group[0], reason)]

    def _of(self, target: Target) -> list[FoundKernel]:
        spec = replace(self.spec, target=target, on_cpu=not self.environment.accelerator)
        try:
            with Worker(spec) as worker:
                contents = worker.ask.contents()
        except UsageError as error:
            return [self._unloadable(target, str(error))]
        return [self._kernel(spec, target, contents, each) for each in contents.kernels]

    def _unloadable(self, target: Target, reason: str) -> FoundKernel:
        report = KernelReport(target.label, target.name or "")
        if reason.endswith((HINT, NOT_RUN)):  # it needs a GPU, say, which is no fault of the file's
            give(report, "not_run", reason)
        elif self.settings.require_hardware and not self.environment.accelerator:
            lack = "hardware is required, and there is no accelerator here"
            give(report, "not_run", f"{lack}. Also, {reason}")
        else:
            give(report, "load_error", reason)
        return FoundKernel(report, target)

    def _kernel(
        self, spec: WorkerSpec, target: Target, contents: Contents, kernel: Inspected
    ) -> FoundKernel:
        report = KernelReport(target.label, kernel.name, kernel.op, version=contents.version)
        report.siblings, report.sources = dict(contents.siblings), dict(contents.sources)
        report.python = os.fspath(self.settings.python or "") or None
        report.judge, report.declares_device = kernel.judge, kernel.declares_device
        on_cpu = kernel.device == "cpu"
        falls_back = self.settings.require_hardware and on_cpu and not kernel.declares_device
        if reason := kernel.invalid or kernel.missing or (NO_HARDWARE if falls_back else None):
            give(report, "load_error" if kernel.invalid else "not_run", reason)
            return FoundKernel(report, target, None, kernel.device, kernel.arguments)
        report.mode, report.device = "hardware", kernel.device_name
        give(report, "not_run", "the run ended before its turn")
        gpus = self.environment.gpus
        spread = tuple(gpus) if kernel.device == "cuda" and len(gpus) > 1 else ()
        ready = replace(spec, name=kernel.name, on_cpu=on_cpu, gpus=spread)
        return FoundKernel(report, target, ready, kernel.device, kernel.arguments)


def _list_folder(group: list[Target], found: list[FoundKernel]) -> None:
    """Tell the gate which files were looked into, even those that gave no kernel."""
    ops = {str(each.file): {x.report.op for x in found if x.target is each} for each in group}
    loaded = {file: sorted(map(str, each)) for file, each in ops.items() if None not in each}
    for each in found:
        if each.report.sources:
            each.report.sources |= digests.listing(str(each.target.file), loaded)


def preview(spec: WorkerSpec) -> tuple[bool, Sequence[str]]:
    """Whether a kernel is interpreted, and the laws that apply to it."""
    with Worker(spec) as worker:
        laws, mode = worker.ask.outline().laws, mode_of(worker)
    return mode == "interpreted", [COMPILES] if mode == "compiled only" else laws
