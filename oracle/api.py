"""`oracle.check` and its kin: the commands, from Python."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oracle.core.results import Finding, KernelReport, Report, Trial
from oracle.declare import choose
from oracle.engine import run
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.report.files import Folder
from oracle.scenarios import run as scenarios
from oracle.traffic import run as traffic

PathLike = str | os.PathLike[str]


class Recorder(Listener):
    """Keeps a folder up to date, so that a run which is killed loses no finding."""

    def __init__(self, out: PathLike | None) -> None:
        self.out = None if out is None else Path(out)
        self._folder = None if self.out is None else Folder(self.out)

    def earlier(self, kernel: KernelReport) -> list[Trial]:
        return self._folder.earlier(kernel) if self._folder else []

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
    return _concluded(run.check(_listed(target), settings_of(**flags), recorder), recorder)


def replay(
    case: PathLike, target: Any = None, *, out: PathLike | None = None, **flags: Any
) -> Report:
    """Run a saved case or a capture again: on the kernel that failed it, or on `target`."""
    recorder = Recorder(out)
    return _concluded(
        traffic.replay(Path(case), _listed(target), settings_of(**flags), recorder), recorder
    )


def check_serving(target: Any = None, *, out: PathLike | None = None, **flags: Any) -> Report:
    """Play a serving engine against a write and an attention, and return the report.

    `target` and the keywords are as for `oracle.check`: a file with both kernels, say, or
    `[write, attend]`. Nothing is raised for a finding: see `report.passed`.
    """
    recorder = Recorder(out)
    return _concluded(scenarios.serving(_listed(target), settings_of(**flags), recorder), recorder)


def check_ranks(
    target: Any = None,
    *,
    ranks: int | Sequence[int] = (),
    out: PathLike | None = None,
    **flags: Any,
) -> Report:
    """Run context parallelism on groups of 2, 3 and 4 processes, or of `ranks`.

    `target` has a `cp_attention`, a `cp_all_gather` or a `paged_attention`. The keywords are as
    for `oracle.check`. Nothing is raised for a finding: see `report.passed`.
    """
    recorder = Recorder(out)
    report = scenarios.ranks(_listed(target), settings_of(**flags), recorder, _listed(ranks))
    return _concluded(report, recorder)


def _listed(target: Any) -> list[Any]:
    return [] if target is None else list(target) if isinstance(target, list | tuple) else [target]


def settings_of(
    *, model: PathLike | None = None, inputs: PathLike | None = None, **flags: Any
) -> Settings:
    """The flags of a check, by name."""
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "focus"]
    for name in flags:
        choose("flag", name, [*known, "model", "inputs"])
    return Settings(**flags, focus=traffic.focus(model, inputs))


def _concluded(report: Report, recorder: Recorder) -> Report:
    recorder.write(report)
    if report.interrupted:
        raise KeyboardInterrupt
    return report
