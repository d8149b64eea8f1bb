"""Tells whether files have changed, by asking for their times.

The files are few and known. Asking works on network and container mounts, which send no events, and
makes no difference between a save in place and a save by rename.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from oracle.core import digests

POLL_SECONDS = 0.05
_CODE = (".py", ".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp", ".ptx")
_CLOCK_SLACK = 10**7  # nanoseconds: a file's time comes from a coarser clock
Stamp = tuple[int, ...]
Mark = Callable[[Path], object]


def stamp(path: Path) -> Stamp:
    """Differs after any save, even of the same text: a worker may have read it half written."""
    try:
        facts = path.stat()
    except (OSError, ValueError):
        return ()
    return facts.st_ctime_ns, facts.st_mtime_ns, facts.st_size, facts.st_ino


def contents(path: Path) -> object:
    """A file's digest, or the names of the code and the folders in a folder."""
    return _contents(path, stamp(path))


@functools.lru_cache(2**14)
def _contents(path: Path, _: Stamp) -> object:
    with contextlib.suppress(OSError, ValueError):
        return tuple(code_in(path)) if path.is_dir() else digests.of_outside(path)
    return None


def code_in(folder: Path) -> list[Path]:
    """Its files of code, and its folders but for hidden ones, caches and environments."""
    with contextlib.suppress(OSError):
        shown = (x for x in sorted(folder.iterdir()) if not x.name.startswith((".", "__pycache__")))
        return [x for x in shown if x.suffix in _CODE or _is_plain_folder(x)]
    return []


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not os.path.lexists(path / "pyvenv.cfg")


class Changes:
    """What has changed since `restart`, among the paths that were added. For any thread."""

    def __init__(self) -> None:
        self._marks: dict[tuple[Path, Mark], object] = {}
        self._changed: set[Path] = set()
        self._lock = threading.Lock()
        self._since = time.time_ns() - _CLOCK_SLACK

    def add(self, paths: Iterable[Path], mark: Mark = stamp) -> None:
        """A file that is first heard of now may have been saved after a worker read it."""
        with self._lock:
            for path in paths:
                if (path, mark) not in self._marks:
                    self._marks[path, mark] = mark(path)
                    if stamp(path)[:1] > (self._since,) and not path.is_dir():
                        self._changed.add(path)

    def forget(self, paths: Iterable[Path]) -> None:
        with self._lock:
            for path in paths:
                self._changed.discard(path)
                for mark in (stamp, contents):
                    self._marks.pop((path, mark), None)

    def seen(self) -> set[Path]:
        """Looks at every path now."""
        with self._lock:
            self._look()
            return set(self._changed)

    def settle(self) -> None:
        """Wait until nothing more is being written."""
        moving = True
        while moving:
            time.sleep(POLL_SECONDS)
            with self._lock:
                moving = self._look()

    def restart(self) -> set[Path]:
        """Count from now on, and give what had changed until now."""
        with self._lock:
            self._since = time.time_ns() - _CLOCK_SLACK
            self._look()
            changed, self._changed = self._changed, set()
        return changed

    def _look(self) -> bool:
        now = {(path, mark): mark(path) for path, mark in self._marks}
        moved = {key[0] for key, mark in now.items() if mark != self._marks[key]}
        self._marks, self._changed = now, self._changed | moved
        return bool(moved)
