"""Writes a file whole or not at all, and never over one that is not the oracle's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from oracle.declare import UsageError

_HEAD_BYTES = 2**18


class Output:
    """A file that a command will write. Make it before the work, so that a refusal comes early.

    `mark` is a regular expression that is found near the start of each file of this kind that
    any release has written. `inputs` are the files that the command reads.
    """

    def __init__(self, path: Path, mark: str, inputs: Iterable[Path] = ()) -> None:
        self.path = path
        self._mark = mark
        with _explained(path):
            if any(os.path.realpath(path) == os.path.realpath(each) for each in inputs):
                raise UsageError(f"{path} is an input of this command; choose another place")
            if not _is_stream(path):
                self._refuse_foreign()
                _try_folder(Path(os.path.realpath(path)).parent)

    def write(self, contents: str | bytes) -> None:
        with _explained(self.path):
            if _is_stream(self.path):
                with self.path.open("ab") as stream:
                    stream.write(_encoded(contents))
                return
            self._refuse_foreign()  # one may have appeared during the work
            path = Path(os.path.realpath(self.path))
            with _draft(path, contents) as draft:
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)

    def _refuse_foreign(self) -> None:
        """An empty file, such as `mktemp` makes, has nothing to lose."""
        with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
            head = file.read(_HEAD_BYTES)
            if head and not re.search(self._mark.encode(), head):
                raise UsageError(
                    f"{self.path} was not written by this command, so it is not replaced;"
                    " move it, or choose another place"
                )


def require_folder(folder: Path) -> None:
    """Refuse a folder that could not be made or written to."""
    with _explained(folder):
        _try_folder(folder)


def create(path: Path, contents: str | bytes) -> bool:
    """Write a new file. False if the name is taken."""
    with _explained(path):
        if os.path.lexists(path):
            return False
        with _draft(path, contents) as draft:
            draft.rename(path)
    return True


@contextlib.contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Make a folder, and keep other runs out of it. A run that is killed leaves no lock."""
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"another run is writing to {folder}; wait for it, or choose another --out"
                ) from None
        yield
    finally:
        with contextlib.suppress(OSError):  # closing would leave the lock to a forked child
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_folder(folder: Path) -> None:
    nearest = next(filter(Path.exists, (folder, *folder.parents)))
    tempfile.TemporaryFile(dir=nearest).close()


@contextlib.contextmanager
def _draft(path: Path, contents: str | bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".oracle-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_encoded(contents))
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _encoded(contents: str | bytes) -> bytes:
    return contents.encode(errors="backslashreplace") if isinstance(contents, str) else contents


def _is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, or the file that our own output is sent to."""
    if path.is_char_device() or path.is_fifo():
        return True
    return str(path) in ("/dev/stdout", "/dev/stderr")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); choose another place") from None
