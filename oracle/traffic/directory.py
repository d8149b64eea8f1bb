"""The folder that captures are written to, by any number of threads and processes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from oracle.core.results import FORMAT, Recipe
from oracle.declare import UsageError
from oracle.traffic.files import SUFFIX

_NAME = re.compile(rf"call-(\d+)(\.json|\{SUFFIX})")


class Full(Exception):
    """The folder has reached its cap."""


class CaptureDir:
    """Calls are numbered in the order in which they were written. `max_bytes` caps them all."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                found = [
                    match for each in folder.iterdir() if (match := _NAME.fullmatch(each.name))
                ]
                self._used = sum((folder / match[0]).lstat().st_size for match in found)
        except OSError as error:
            raise UsageError(f"cannot capture to {folder} ({error.strerror})") from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot capture to {folder} (it is not writable)")
        self._next = 1 + max((int(match[1]) for match in found), default=0)

    def add(self, fields: Recipe, data: bytes) -> Path:
        """Write the tensors and then the JSON, so that a capture which exists is whole."""
        with self._locked():
            while others := list(filter(os.path.lexists, self._paths())):
                self._used += sum(each.lstat().st_size for each in others)
                self._next += 1
            tensors, case = self._paths()
            items = {"format": FORMAT, **fields, "tensors": tensors.name}.items()
            lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
            text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
            if self._used + len(data) + len(text) > self.max_bytes:
                raise Full
            try:
                _write(tensors, data)
                _write(case, text)
            except BaseException:
                tensors.unlink(missing_ok=True)
                raise
        return case

    def _paths(self) -> tuple[Path, Path]:
        stem = self.folder / f"call-{self._next:06}"
        return stem.with_suffix(SUFFIX), stem.with_suffix(".json")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Each use opens the folder anew, so the lock holds between threads too."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):  # closing would leave it to a forked child
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name(".oracle-draft")  # there is one writer at a time
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
