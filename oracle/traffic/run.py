"""`--model`, `--inputs` and `oracle replay`, in the process that runs them. No torch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oracle.core.results import Finding, Report, SavedCase
from oracle.declare import UsageError
from oracle.engine.focus import Focus, concerned
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.engine.subject import Worker, open_worker
from oracle.engine.survey import FoundKernel, Survey
from oracle.models.hub import config_of
from oracle.models.read import for_kernels, read_model
from oracle.report.files import read_case
from oracle.scenarios import run as scenarios
from oracle.traffic.files import is_capture, read_captures
from oracle.traffic.on_model import on_model
from oracle.traffic.replaying import WORKER, replay_captures

PathLike = str | os.PathLike[str]
_ONE_FAMILY = ("paged_attention", "write_attention", "partitioned_decode")


def focus(model: PathLike | None = None, inputs: PathLike | None = None) -> Focus:
    """What `--model` or `--inputs` narrows a check to."""
    if model is not None and inputs is not None:
        raise UsageError("give --model or --inputs, not both: recorded inputs have their own sizes")
    if "" in (model, inputs):
        raise UsageError("--model needs a name or a path, and --inputs a folder")
    if model is not None:
        name = os.fspath(model)
        return on_model(for_kernels(read_model(config_of(name), name)))
    if inputs is not None:
        calls = read_captures(Path(inputs).expanduser())
        return OnCaptures(f"the inputs in {inputs}", WORKER, {"files": _by_op(calls)}, calls)
    return Focus()


def replay(path: Path, specs: list[Any], settings: Settings, listener: Listener) -> Report:
    """Run a saved case, a capture or a folder of captures again."""
    if not path.is_dir() and not is_capture(saved := read_case(path)):
        return scenarios.replay(saved, specs, settings, listener)
    calls = read_captures(path)
    on_captures = OnCaptures(None, WORKER, {"files": {}}, calls)
    return replay_captures(calls, specs, replace(settings, focus=on_captures), listener)


def default_out(path: Path) -> Path | None:
    """Where a replay saves what it shrinks. A case that a check saved is shrunk already."""
    unshrunk = path.is_dir() or (is_capture(saved := read_case(path)) and not saved.digest)
    return Path("reports/replay") if unshrunk else None


@dataclass(frozen=True)
class OnCaptures(Focus):
    calls: Sequence[SavedCase] = ()

    def choose(self, candidates: list[FoundKernel], survey: Survey) -> list[FoundKernel]:
        with open_worker(survey.subject) as worker:
            files = [str(Path(each.source).absolute()) for each in self.calls]
            worker.ask("extend", module=WORKER, function="verify", files=files)
        served = _by_op(self.calls)
        ops = ", ".join(dict.fromkeys(each.op for each in self.calls))
        reason = f"no call of its op was recorded, only of {ops}"
        return concerned(
            candidates, [None if x.report.op in served else reason for x in candidates]
        )

    def keep(self, worker: Worker, finding: Finding) -> None:
        """The saved case gets a file with its own few values, and so outlives the capture."""
        cases = [finding.trial.case, *finding.trial.before]
        if kept := worker.ask_extra("extend", module=WORKER, function="portable", cases=cases):
            case, *before = kept["cases"]
            finding.trial = replace(finding.trial, case=case, before=before)
            finding.files = kept["files"]


def _by_op(calls: Sequence[SavedCase]) -> dict[str, list[str]]:
    """The captures whose values each op can be checked on."""
    files: dict[str, list[str]] = {}
    for call in calls:
        for op in _ONE_FAMILY if call.op in _ONE_FAMILY else [call.op]:
            files.setdefault(op, []).append(str(Path(call.source).absolute()))
    return files
