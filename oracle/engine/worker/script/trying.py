"""Runs a script, to see that it shows its failure."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.memory import Memory
from oracle.core.stream import Stream
from oracle.core.violation import Violation

_PATIENCE = 300
Draw = Callable[..., Tensor]


def here(program: str, caller: Caller, case: Case) -> str:
    """What a script printed if it failed, or else nothing. It gets this process's kernel."""
    said, memory = io.StringIO(), Memory(caller.runner.device, {})
    memory.poison = 0  # a script that needs the heap poisoned must see to that
    with (
        contextlib.suppress(Violation, MemoryError),
        caller.runner.guard(case, memory),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            exec(program, {"adapter": caller.op.kernel.function})
        except SystemExit as end:
            return said.getvalue() if end.code == 1 else ""
    return ""


def apart(script: str, on_cpu: bool) -> str:
    """The same of a new process, in which the kernel has no past and may crash."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    environment = os.environ | hidden | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(subprocess.TimeoutExpired):
        (path := Path(folder, "script.py")).write_text(script, "utf-8", "backslashreplace")
        done = subprocess.run(
            [sys.executable, path], env=environment, capture_output=True, timeout=_PATIENCE
        )
        return done.stdout.decode(errors="replace") if done.returncode == 1 else ""
    return ""


@contextlib.contextmanager
def simple_values(period: int) -> Iterator[None]:
    """Cases are built from a few round numbers, which repeat with this period along each axis."""

    def repeating(draw: Draw, tidy: Callable[[Tensor], Tensor] = torch.clone) -> Draw:
        def drawn(stream: Stream, *arguments: int) -> Tensor:
            values = draw(stream, *arguments)  # all of them, so that later draws stay the same
            for axis, size in enumerate(values.shape):
                values = values.index_select(axis, torch.arange(size) % period)
            return tidy(values)

        return drawn

    with mock.patch.multiple(
        Stream,
        normal=repeating(Stream.normal, lambda x: ((4 * x.abs()).floor() + 1).copysign(x) / 4),
        uniform=repeating(Stream.uniform, lambda x: ((15 * x).floor() + 1) / 16),
        signs=repeating(Stream.signs),
        integers=repeating(Stream.integers),
    ):
        yield
