"""`oracle.check` and `oracle.replay`: the commands, from Python."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from oracle.core.results import Finding, KernelReport, Report
from oracle.declare import choose
from oracle.engine import run
from oracle.engine.listener import Listener
from oracle.engine.replay import replay as replay_case
from oracle.engine.settings import Settings
from oracle.report.files import Folder, read_case

PathLike = str | os.PathLike[str]


class Recorder(Listener):
    """Keeps a folder up to date, so that a run which is killed loses no finding."""

    def __init__(self, out: PathLike | None) -> None:
        self.out = None if out is None else Path(out)
        self._folder = None if self.out is None else Folder(self.out)

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        if self._folder:
            self._folder.save(kernel, finding)

    def finished(self, kernel: KernelReport, report: Report) -> None:
        self.write(report)

    def write(self, report: Report) -> None:
        if self._folder:
            self._folder.write(report)


def check(target: Any = None, *, out: PathLike | None = None, **flags: Any) -> Report:
    """Search kernels for a wrong answer, and return the report.

    `target` is a decorated function, anything that `--target` takes, or a list of these. The
    other keywords are the command's flags, such as `effort="quick"`. Files are written only if
    `out` names a folder. Nothing is raised for a finding: see `report.passed`.
    """
    recorder = Recorder(out)
    return _concluded(run.check(_listed(target), _settings(flags), recorder), recorder)


def replay(
    case: PathLike, target: Any = None, *, out: PathLike | None = None, **flags: Any
) -> Report:
    """Run a saved case again: on the kernel that failed it, or on `target`."""
    saved, recorder = read_case(Path(case)), Recorder(out)
    return _concluded(replay_case(saved, _listed(target), _settings(flags), recorder), recorder)


def _listed(target: Any) -> list[Any]:
    return [] if target is None else list(target) if isinstance(target, list | tuple) else [target]


def _settings(flags: dict[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    return Settings(**{choose("flag", name, known): value for name, value in flags.items()})


def _concluded(report: Report, recorder: Recorder) -> Report:
    recorder.write(report)
    if report.interrupted:
        raise KeyboardInterrupt
    return report
