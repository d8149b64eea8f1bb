"""`oracle.check` and its kin: the commands, from Python."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from oracle.core.results import Report
from oracle.declare import choose
from oracle.engine import run
from oracle.engine.settings import PathLike, Settings
from oracle.recorder import Recorder
from oracle.scenarios import run as scenarios
from oracle.traffic import run as traffic


def check(target: object = None, *, out: PathLike | None = None, **flags: object) -> Report:
    """Search kernels for a wrong answer, and return the report.

    `target` is a decorated function, anything that `--target` takes, or a list of these. The
    other keywords are the command's flags, such as `effort="quick"`. Files are written only if
    `out` names a folder. Nothing is raised for a finding: see `report.passed`.
    """
    settings = settings_of(**flags)
    focus = traffic.focus(settings.model, settings.inputs)
    return _recorded(functools.partial(run.check, focus=focus), target, out, settings, focus.scope)


def replay(
    case: PathLike, target: object = None, *, out: PathLike | None = None, **flags: object
) -> Report:
    """Run a saved case or a capture again: on the kernel that failed it, or on `target`."""
    again = functools.partial(traffic.replay, Path(case))
    return _recorded(again, target, out, settings_of(**flags), run.A_REPLAY)


def check_serving(target: object = None, *, out: PathLike | None = None, **flags: object) -> Report:
    """Play a serving engine against a write and an attention, and return the report.

    `target` and the keywords are as for `oracle.check`: a file with both kernels, say, or
    `[write, attend]`. Nothing is raised for a finding: see `report.passed`.
    """
    return _recorded(scenarios.serving, target, out, settings_of(**flags))


def check_ranks(
    target: object = None,
    *,
    ranks: int | Sequence[int] = (),
    out: PathLike | None = None,
    **flags: object,
) -> Report:
    """Run context parallelism on groups of 2, 3 and 4 processes, or of `ranks`.

    `target` has a `cp_attention`, a `cp_all_gather` or a `paged_attention`. The keywords are as
    for `oracle.check`. Nothing is raised for a finding: see `report.passed`.
    """
    sizes = ranks if isinstance(ranks, list | tuple) else [cast(int, ranks)]
    on_ranks = functools.partial(scenarios.ranks, sizes=sizes)
    return _recorded(on_ranks, target, out, settings_of(**flags))


def _listed(target: object) -> list[object]:
    return [] if target is None else list(target) if isinstance(target, list | tuple) else [target]


def settings_of(**flags: Any) -> Settings:
    """The flags of a check, by name."""
    for name in flags:
        choose("flag", name, [field.name for field in dataclasses.fields(Settings)])
    return Settings(**flags)


def _recorded(
    command: Callable[[list[object], Settings, Recorder], Report],
    target: object,
    out: PathLike | None,
    settings: Settings,
    scope: str | None = None,
) -> Report:
    recorder, targets = Recorder(out), _listed(target)
    with recorder.recording(targets, settings, scope):
        report = command(targets, settings, recorder)
    recorder.write(report)
    if report.interrupted:
        raise KeyboardInterrupt
    return report
