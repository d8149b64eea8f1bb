"""Notes which source files a target is made of, so that a report can go stale with them."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oracle.core import digests
from oracle.engine.targets import Target
from oracle.runtimes.releases import cache_folder

_NATIVE = (".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp", ".ptx")
_CLOCK_SLACK = 0.01  # a file's time comes from a coarser clock
_GENERATED = (".", "torchinductor", "site-packages", "dist-packages")  # how such folders begin


class Sources:
    """The Python files that are imported from now on, and the C++ files that go with them.

    Those are the ones that are opened, that lie beside a file which counts, or under a `csrc`
    beside it. Installed packages are left out: the report has their versions.
    """

    def __init__(self, target: Target) -> None:
        self._file = Path(target.file) if target.file else None
        self._absolute = Path(target.label).expanduser().is_absolute()
        self._foreign = [Path(sysconfig.get_path("stdlib")), cache_folder()]
        self._started = time.time() - _CLOCK_SLACK
        self._modules = set(sys.modules)
        self._opened: list[str] = [target.file] if target.file else []
        self._seen: set[Path] = set()
        sys.addaudithook(self._audit)

    def news(self) -> dict[str, str]:
        """A digest of each file that has joined since the last call, the target's own first."""
        found = {}
        for path in self._fresh():
            self._seen.add(path)
            with contextlib.suppress(OSError):
                found[self._name(path)] = digests.of_file(path)
        self._opened.clear()
        return found

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(_NATIVE):
            self._opened.append(str(arguments[0]))

    def _fresh(self) -> Iterator[Path]:
        if not self._opened and sys.modules.keys() <= self._modules:
            return
        # A module moves to the end of `sys.modules` when it has run, so a package comes last.
        modules = {
            name: each for name, each in sys.modules.copy().items() if name not in self._modules
        }
        self._modules.update(modules)
        specs = [getattr(each, "__dict__", {}).get("__spec__") for each in modules.values()]
        origins = [str(getattr(spec, "origin", "")) for spec in reversed(specs)]
        imported = [origin for origin in origins if origin.endswith(".py")]
        for path in map(Path, map(os.path.abspath, [*self._opened, *imported])):
            if path not in self._seen and self._counts(path):
                yield path
                beside = sorted({*path.parent.glob("*"), *path.parent.glob("csrc/**/*")})
                native = (each for each in beside if each.suffix in _NATIVE)
                yield from (
                    each for each in native if each not in self._seen and self._counts(each)
                )

    def _counts(self, path: Path) -> bool:
        if path == self._file:
            return True
        if path.is_relative_to(digests.PACKAGE):
            return path.is_relative_to(digests.PACKAGE / "targets")
        shared = os.path.commonpath([path, self._file or Path.cwd()])
        generated = any(part.startswith(_GENERATED) for part in path.relative_to(shared).parts[:-1])
        foreign = any(map(path.is_relative_to, self._foreign))
        return not (generated or foreign or self._is_temporary(path))

    def _is_temporary(self, path: Path) -> bool:
        """Compilers leave their intermediate files in the temporary folder."""
        folder = Path(tempfile.gettempdir())
        try:
            new = path.stat().st_mtime >= self._started
        except OSError:
            return True
        loose = path.parent == folder and path.suffix in _NATIVE
        return loose or (new and path.is_relative_to(folder))

    def _name(self, path: Path) -> str:
        if path.is_relative_to(digests.PACKAGE):
            return digests.OURS + path.relative_to(digests.PACKAGE).as_posix()
        return str(path) if self._absolute else os.path.relpath(path)
