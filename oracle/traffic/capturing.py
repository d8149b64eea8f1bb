"""`oracle.capture`: records the calls that a program makes of its kernels."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Self, cast

import torch

from oracle.core.recorded.arrays import why_unreadable
from oracle.core.recorded.tensors import encode
from oracle.declare import OBSERVERS, Function, Kernel, UsageError, declaration
from oracle.engine.discovery import kernels_of
from oracle.engine.targets import IN_WORKER
from oracle.traffic import recorded
from oracle.traffic.directory import CaptureDir, Full
from oracle.traffic.files import sealed

MAX_BYTES = 2**30
_MOST_REASONS = 20
_log = logging.getLogger("oracle")  # a warning can be made an error, and would break the call


class Capture:
    """Records calls of `@oracle.kernel` functions in a folder, for `oracle replay`.

    As a context manager it records every kernel, in every thread. As a decorator it records one.
    `paths` lists the captures that it wrote, and `skipped` counts the other calls by reason.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError("name the folder first, as in oracle.capture(DIR)(kernel)")
        if not (isinstance(max_bytes, int | float) and max_bytes > 0):
            raise UsageError(f"max_bytes must be a positive number of bytes; got {max_bytes!r}")
        self.paths: list[Path] = []
        self.skipped: Counter[str] = Counter()
        self.full = False
        # A worker loads a user's script to check its kernels, and that is no real traffic.
        idle, path = IN_WORKER in os.environ, Path(folder).expanduser().absolute()
        self._directory = None if idle else CaptureDir(path, max_bytes)

    def __enter__(self) -> Self:
        OBSERVERS.append(self._observe)
        return self

    def __exit__(self, *_: object) -> None:
        OBSERVERS.remove(self._observe)

    def __call__(self, function: Function) -> Function:
        """The same kernel, which records its calls."""
        if not (kernel := declaration(function)):
            raise UsageError(f"{function!r} is not a kernel; decorate it with @oracle.kernel(OP)")

        @functools.wraps(function)
        def recording(*args: object, **kwargs: object) -> object:
            if self._observe not in OBSERVERS:
                self._observe(kernel, args, kwargs)
            return function(*args, **kwargs)

        return cast(Function, recording)

    def _observe(self, kernel: Kernel, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if torch.compiler.is_compiling():
            return
        with contextlib.suppress(TypeError):  # the call itself is about to raise it
            bound = inspect.signature(kernel.function).bind(*args, **kwargs)
            bound.apply_defaults()
            self.record(kernel, bound.arguments)

    def record(self, kernel: Kernel, arguments: Mapping[str, object], note: str = "") -> None:
        """Write one call down, or say why not. Nothing is raised."""
        if not self._directory:
            return
        try:
            if self.full:
                raise Full
            given = {name: value for name, value in arguments.items() if value is not None}
            self._write(self._directory, kernel, given, note)
        except Full:
            self.full = True
            cap = f"its cap of {self._directory.max_bytes:,.0f} bytes (max_bytes)"
            self.skip(f"{self._directory.folder} has reached {cap}, so no more calls are recorded")
        except Exception as error:
            cause = error if isinstance(error, UsageError) else repr(error)
            self.skip(f"a call of {kernel.op} is not recorded: {cause}")

    def skip(self, reason: str) -> None:
        """Count a call that is not recorded. Each reason is said once."""
        if reason not in self.skipped and len(self.skipped) >= _MOST_REASONS and not self.full:
            reason = "more calls are not recorded, for other reasons"
        first = reason not in self.skipped
        self.skipped[reason] += 1
        if first:
            _log.warning("oracle.capture: %s", reason)

    def _write(
        self, directory: CaptureDir, kernel: Kernel, arguments: dict[str, object], note: str
    ) -> None:
        if reason := why_unreadable(arguments.values()):
            raise UsageError(reason)
        op = recorded.bind(kernel)
        with torch.no_grad(), torch.device("cpu"):
            case, tensors = op.record(arguments, directory.max_bytes)
            data = encode(tensors)
        fields = sealed(op.name, case.but(note=note).whole(), data)
        self.paths.append(directory.add({"op": op.name, **_origin(kernel), **fields}, data))


capture = Capture


def _origin(kernel: Kernel) -> dict[str, str]:
    """The target and the name under which a replay finds the kernel, if it is in a file."""
    module = sys.modules.get(getattr(kernel.function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not module or not file or not Path(file).is_file():
        return {}
    target = module.__name__ if module.__name__.startswith("oracle.") else str(Path(file).resolve())
    name = _name_in(module, kernel.declared)
    return {"target": target, "kernel": name} if name else {}


@functools.lru_cache(maxsize=256)
def _name_in(module: ModuleType, declared: object) -> str | None:
    kernels, _ = kernels_of(module)
    return next((name for name, each in kernels.items() if each.declared is declared), None)
