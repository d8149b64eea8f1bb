"""`--model`, `--inputs` and `oracle replay`, in the process that runs them. No torch."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oracle.core.results import Report, SavedCase
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import Focus, FoundKernel, concerned
from oracle.engine.listener import Listener
from oracle.engine.settings import PathLike, Settings
from oracle.models.hub import config_of
from oracle.models.read import for_kernels, read_model
from oracle.report.files import read_case
from oracle.scenarios import run as scenarios
from oracle.traffic import remote
from oracle.traffic.files import is_capture, read_captures
from oracle.traffic.on_model import on_model
from oracle.traffic.replaying import replay_captures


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
        return _on_captures(calls, _by_op(calls), f"the inputs in {inputs}")
    return Focus()


def replay(path: Path, targets: Sequence[object], settings: Settings, listener: Listener) -> Report:
    """Run a saved case, a capture or a folder of captures again."""
    if not path.is_dir() and not is_capture(saved := read_case(path)):
        return scenarios.replay(saved, targets, settings, listener)
    calls = read_captures(path)
    return replay_captures(calls, targets, settings, listener, _on_captures(calls, {}))


def default_out(path: Path) -> Path | None:
    """Where a replay saves what it shrinks. A case that a check saved is shrunk already."""
    unshrunk = path.is_dir() or (is_capture(saved := read_case(path)) and not saved.digest)
    return Path("reports/replay") if unshrunk else None


@dataclass(frozen=True)
class OnCaptures(Focus):
    calls: Sequence[SavedCase] = ()

    def choose(self, kernels: list[FoundKernel], spec: WorkerSpec) -> list[FoundKernel]:
        with Worker(spec) as worker:
            files = [str(Path(each.source).absolute()) for each in self.calls]
            served = worker.call(remote.verify, files)
        ops = ", ".join(dict.fromkeys(each.op for each in self.calls))
        reason = f"no call of its op was recorded, only of {ops}"
        return concerned(kernels, [None if x.report.op in served else reason for x in kernels])


def _on_captures(
    calls: Sequence[SavedCase], files: dict[str, list[str]], scope: str | None = None
) -> OnCaptures:
    """A saved case gets a file with its own few values, and so outlives the capture."""
    planner = functools.partial(remote.inputs_plan, files=files)
    return OnCaptures(scope, planner, remote.portable, calls)


def _by_op(calls: Sequence[SavedCase]) -> dict[str, list[str]]:
    """The captures of each op."""
    files: dict[str, list[str]] = {}
    for call in calls:
        files.setdefault(call.op, []).append(str(Path(call.source).absolute()))
    return files
