"""Finds out which kernels the targets hold, and how each of them would run here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from oracle.core import digests
from oracle.core.results import COMPILES, KernelReport
from oracle.declare import UsageError, choose
from oracle.engine import targets
from oracle.engine.fork_server import ForkServer
from oracle.engine.known import Known
from oracle.engine.modes import other_mode
from oracle.engine.settings import Settings
from oracle.engine.subject import WorkerSpec, open_worker
from oracle.engine.targets import Target
from oracle.engine.verdict import NO_HARDWARE
from oracle.runtimes.stand_ins.device import HINT


@dataclass
class FoundKernel:
    """A kernel, or a target that gave none. Without a `subject` it cannot run: see its report."""

    report: KernelReport
    target: Target
    subject: WorkerSpec | None = None
    device: str | None = None


class Survey:
    def __init__(self, fork_server: ForkServer, settings: Settings) -> None:
        self.subject = WorkerSpec(fork_server, settings, known=Known(settings.known))
        self.settings = settings

    @cached_property
    def environment(self) -> dict[str, Any]:
        with open_worker(self.subject) as worker:
            return worker.ask("environment")

    def candidates(self, specs: Iterable[Any]) -> list[FoundKernel]:
        """The kernels of these targets. No target means those of ours that run here."""
        op = self.settings.op
        groups = [targets.resolve(spec) for spec in specs]
        if groups:
            found = [candidate for group in groups for candidate in self._of_group(group)]
        else:
            ours = [self._of(target) for target in targets.ours()]
            running = [each for group in filter(self._runs, ours) for each in group if each.subject]
            found = running or [each for group in ours for each in group]
        unique = {
            (each.target.file, each.target.label, each.report.name, each.target.pickled): each
            for each in found
        }
        if op and all(each.report.op for each in found):
            choose("op", op, sorted({*self.environment["ops"], *(str(x.report.op) for x in found)}))
        chosen = [each for each in unique.values() if not op or each.report.op in (op, None)]
        if not chosen:
            present = ", ".join(sorted({str(each.report.op) for each in found}))
            raise UsageError(f"no kernel of these targets computes {op}; they have: {present}")
        return self.settings.focus.choose(chosen, self)

    def _runs(self, group: list[FoundKernel]) -> bool:
        """Whether a target of ours runs here, or has only to compile."""
        subject = next((each.subject for each in group if each.subject), None)
        if not subject or self.settings.compile_only or not subject.on_cpu:
            return bool(subject)
        return preview(subject)[1] != [COMPILES]

    def _of_group(self, group: list[Target]) -> list[FoundKernel]:
        found = [candidate for target in group for candidate in self._of(target)]
        if group[0].may_be_empty and not group[0].name:
            _list_folder(group, found)
        reason = "no file in its folder has such a kernel; decorate one with @oracle.kernel(OP)"
        return found or [self._unloadable(group[0], reason)]

    def _of(self, target: Target) -> list[FoundKernel]:
        subject = replace(self.subject, target=target, on_cpu=not self.environment["accelerator"])
        try:
            with open_worker(subject) as worker:
                return [self._candidate(subject, target, kernel) for kernel in worker.ask("survey")]
        except UsageError as error:
            return [self._unloadable(target, str(error))]

    def _unloadable(self, target: Target, reason: str) -> FoundKernel:
        report = KernelReport(target.label, target.name or "", verdict="load_error", reason=reason)
        if reason.endswith(HINT):  # it needs a GPU, which is no fault of the file's
            report.verdict = "not_run"
        elif self.settings.require_hardware and not self.environment["accelerator"]:
            report.verdict = "not_run"
            report.reason = (
                f"hardware is required, and there is no accelerator here. Also, {reason}"
            )
        return FoundKernel(report, target)

    def _candidate(
        self, subject: WorkerSpec, target: Target, kernel: dict[str, Any]
    ) -> FoundKernel:
        report = KernelReport(target.label, kernel["name"], version=kernel["version"])
        report.siblings, report.sources = kernel["siblings"], kernel["sources"]
        report.python = os.fspath(self.settings.python or "") or None
        report.op = kernel["op"] if kernel["known"] else None
        report.judge = kernel.get("judge")
        if "invalid" in kernel:
            report.verdict, report.reason = "load_error", kernel["invalid"]
            return FoundKernel(report, target)
        on_cpu, report.declares_device = kernel["device"] == "cpu", kernel["declares_device"]
        if self.settings.require_hardware and on_cpu and not kernel["declares_device"]:
            report.reason = NO_HARDWARE
        report.reason = kernel["missing"] or report.reason
        if report.reason:
            return FoundKernel(report, target, device=kernel["device"])
        report.mode, report.device = "hardware", kernel["device_name"]
        report.reason = "the run ended before its turn"
        gpus = self.environment["gpus"]
        spread = tuple(gpus) if kernel["device"] == "cuda" and len(gpus) > 1 else ()
        ready = replace(subject, name=kernel["name"], on_cpu=on_cpu, gpus=spread)
        return FoundKernel(report, target, ready, kernel["device"])


def _list_folder(group: list[Target], found: list[FoundKernel]) -> None:
    """Tell the gate which files were looked into, even those that gave no kernel."""
    ops = {str(each.file): {x.report.op for x in found if x.target is each} for each in group}
    loaded = {file: sorted(map(str, each)) for file, each in ops.items() if None not in each}
    for each in found:
        if each.report.sources:
            each.report.sources |= digests.listing(str(each.target.file), loaded)


def preview(subject: WorkerSpec) -> tuple[bool, list[str]]:
    """Whether a kernel is interpreted, and the laws that apply to it."""
    with open_worker(subject) as worker:
        laws, mode = worker.ask("outline")["laws"], other_mode(worker)
    return mode == "interpreted", [COMPILES] if mode == "compiled only" else laws
