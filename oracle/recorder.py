"""Keeps a run's folder up to date, so that it tells the truth however the run ends."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from oracle.core.results import Finding, KernelReport, Report, Trial
from oracle.declare import UsageError
from oracle.engine import targets
from oracle.engine.listener import Listener
from oracle.engine.run import A_REPLAY, new_report
from oracle.engine.settings import Settings
from oracle.report.files import REPORT_MARK, Folder, read_report
from oracle.report.writing import Output, reserved

_NOT_LOADED = "the run ended before its targets were loaded"


class Recorder(Listener):
    """From `begin` until `write`, report.json says that the run was interrupted.

    Without `out`, nothing is written. `run` is the folder of the whole run, if `out` is a test's.
    """

    def __init__(self, out: str | os.PathLike[str] | None, run: Path | None = None) -> None:
        self.out = None if out is None else Path(out)
        self._folder = self.out and Folder(self.out, run)
        self._report = self.out and Output(self.out / "report.json", REPORT_MARK)
        self._lock = contextlib.ExitStack()
        self._loading = False  # whether it has begun, and does not know its kernels yet
        self._asked: list[KernelReport] = []  # stand for the kernels until those are known
        self._older: bytes | None = None  # the report that was here
        self._older_judged = False

    @contextlib.contextmanager
    def recording(
        self, specs: Sequence[object], settings: Settings, scope: str | None = None
    ) -> Iterator[None]:
        """Around a run. The caller then gives its report to `write`."""
        try:
            self.begin(specs, settings, scope)
            yield
        except BaseException as error:
            with contextlib.closing(self):
                if isinstance(error, UsageError):
                    self.withdraw()
            raise

    def begin(self, specs: Sequence[object], settings: Settings, scope: str | None = None) -> None:
        """A worker gets here when it loads a script that checks itself, and must not write."""
        if not self._report or targets.IN_WORKER in os.environ:
            return
        asked = [_asked(spec, settings.op) for spec in specs]
        if not specs and scope != A_REPLAY:
            asked = [_asked(each.label, settings.op) for each in targets.ours()]
        path = self._report.path
        self._lock.enter_context(reserved(path.parent))
        with contextlib.suppress(OSError, UsageError):
            self._older = path.read_bytes() if path.is_file() else None
            self._older_judged = bool(self._older) and _judged(read_report(path))
        self._put(replace(new_report(settings, scope), kernels=asked, interrupted=True))
        self._asked, self._loading = asked, True

    def withdraw(self) -> None:
        """A run that was refused before it knew its kernels says nothing about them."""
        if self._report and self._loading:
            if self._older is None:
                self._report.path.unlink(missing_ok=True)
            else:
                self._report.write(self._older)

    def close(self) -> None:
        """Let other runs into the folder."""
        self._lock.close()

    def earlier(self, kernel: KernelReport) -> list[Trial]:
        return self._folder.earlier(kernel) if self._folder else []

    def listed(self, report: Report) -> None:
        self._put(replace(report, interrupted=True))

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        if self._folder:
            self._folder.save(kernel, finding)

    def finished(self, kernel: KernelReport, report: Report) -> None:
        self._put(replace(report, interrupted=True))

    def write(self, report: Report) -> None:
        """The run's last word. If it judged nothing, as with a mistyped target, the older stays."""
        with contextlib.closing(self):
            if self.out and self._older and self._older_judged and not _judged(report):
                Output(self.out / "report.json.previous", REPORT_MARK).write(self._older)
            self._put(replace(report, kernels=report.kernels or self._asked))

    def _put(self, report: Report) -> None:
        self._loading = False
        for kernel in report.kernels:
            for finding in kernel.findings:
                if self._folder and not finding.case_file:
                    self._folder.save(kernel, finding)
        if self._report:
            self._report.write(json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n")


def _asked(spec: object, op: str | None) -> KernelReport:
    """A folder keeps its own name, since only some of its files hold kernels."""
    target = targets.resolve(spec)[0]
    label = target.label
    if target.may_be_empty and isinstance(spec, str | os.PathLike):
        label = os.fspath(spec).removesuffix(f":{target.name or ''}")
    return KernelReport(label, target.name or "", op, reason=_NOT_LOADED)


def _judged(report: Report) -> bool:
    return any(kernel.cases for kernel in report.kernels)
