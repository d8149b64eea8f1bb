"""The files that this process opens, maps or hands to a program, as Python's audit hooks tell."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_LOADS = ("import", "ctypes.dlopen")
# For each way to start a program: where the program and its arguments are in the event.
_STARTS = {
    "subprocess.Popen": slice(2),
    "os.exec": slice(2),
    "os.posix_spawn": slice(2),
    "os.spawn": slice(1, 3),
    "os.system": slice(1),
}
_EVENTS = frozenset(("open", "os.rename", "sqlite3.connect", *_LOADS, *_STARTS))
_MAPS_EVERY = 32  # calls. Native code can load a library unannounced, and reading the maps is slow


class Touched:
    """Watches from now on. All paths are absolute."""

    def __init__(self) -> None:
        self.written: set[str] = set()
        self.commands: set[str] = set()  # each word of a command line that may be a path
        self.mapped_before = _mapped()
        self._mapped = set(self.mapped_before)
        self._new: dict[str, None] = {}
        self._loaded = self._paused = False
        self._calls = 0
        sys.addaudithook(self._audit)

    @contextlib.contextmanager
    def news(self) -> Iterator[list[str]]:
        """The paths since the last call. What the block itself opens is not noted."""
        self._paused = True
        try:
            if self._loaded or self._calls < 4 or not self._calls % _MAPS_EVERY:
                mapped = _mapped() - self._mapped
                self._mapped |= mapped
                self._new |= dict.fromkeys(sorted(mapped))
            new, self._new = self._new, {}
            self._calls, self._loaded = self._calls + 1, False
            yield list(new)
        finally:
            self._paused = False

    def _audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if event not in _EVENTS or self._paused:
            return
        with contextlib.suppress(OSError, ValueError):  # an error here would fail the kernel's call
            self._loaded |= event in _LOADS
            if event in _STARTS:
                folder = _text(arguments[2]) if event == "subprocess.Popen" else ""
                for word in _words(arguments[_STARTS[event]]):
                    self.commands.add(self._note(os.path.join(folder, word)))  # noqa: PTH118
            elif event == "os.rename":
                self.written.add(self._note(_text(arguments[1])))
            elif event != "import":
                path = self._note(_text(arguments[0]))
                flags = arguments[2] if event == "open" else 0
                if isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR):
                    self.written.add(path)

    def _note(self, name: str) -> str:
        """An import that finds compiled bytecode never opens the source."""
        path = os.path.abspath(name)  # noqa: PTH100, which would follow links
        if path.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                self._new[importlib.util.source_from_cache(path)] = None
        self._new[path] = None
        return path


def _text(name: object) -> str:
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def _words(command: object) -> Iterator[str]:
    """Whatever in a command may name a file: a word, a part of a shell's line, a flag's value."""
    if isinstance(command, list | tuple):
        for part in command:
            yield from _words(part)
    elif line := _text(command):
        words = [line]
        with contextlib.suppress(ValueError):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words += lexer
        for word in dict.fromkeys(words):
            yield from (word, word.partition("=")[2], shutil.which(word) or "")
            yield word.replace(".", "/") + ".py"  # as after `python -m`


def _mapped() -> set[str]:
    """The libraries and other files in this process's memory. Only Linux tells."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return set()
    return {line[line.index(" /") + 1 :] for line in lines if " /" in line}
