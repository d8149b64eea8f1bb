"""Which files to watch for a target or a kernel."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from oracle.core import digests
from oracle.core.results import KernelReport
from oracle.engine.settings import Settings
from oracle.watch.changes import code_in

_MOST_NEARBY = 1000
_PLACE = re.compile(r"\(([^()]+), line \d+\)")  # in the reason why a target does not load


def read_by(sources: Mapping[str, str]) -> list[Path]:
    return _paths([*digests.files(sources), *digests.under(digests.OUTSIDE, sources)])


def written_by(sources: Mapping[str, str]) -> list[Path]:
    names = digests.under(digests.WRITTEN, sources)
    return _paths(name.removeprefix(digests.OUTSIDE) for name in names)


def _paths(names: Iterable[str]) -> list[Path]:
    ours = f"{digests.PACKAGE}/"
    return [Path(name.replace(digests.OURS, ours, 1)).absolute() for name in names]


def has_unknown_sources(kernel: KernelReport) -> bool:
    """A worker that fails to load, dies or hangs does not tell which files it has read."""
    lost = any(finding.kind in ("crash", "hang") for finding in kernel.findings)
    return lost or not kernel.sources or kernel.verdict == "load_error"


def named_by(kernel: KernelReport) -> list[Path]:
    return _paths(_PLACE.findall(kernel.reason or ""))


def nearby(folder: Path, out: Path) -> list[Path]:
    """A folder with the code and the folders below it, the nearest first, but for a run's own."""
    found, own = [folder.absolute()], out.absolute()
    for path in found:
        if len(found) < _MOST_NEARBY and path.is_dir():
            found += (each for each in code_in(path) if each != own)
    return found


def given_by(settings: Settings) -> Iterator[Path]:
    """What flags name, and so bears on every verdict."""
    for name in filter(None, (settings.known, settings.model, settings.inputs)):
        path = Path(name).expanduser().absolute()
        yield from (path, *filter(Path.is_file, path.glob("*"))) if path.is_dir() else [path]


def imported(_: object) -> list[str]:
    """In a new worker: the files that it has from the process that it was forked from."""
    modules = (object.__getattribute__(x, "__dict__") for x in sys.modules.copy().values() if x)
    return [str(each["__file__"]) for each in modules if each.get("__file__")]


def drop_bytecode(source: Path) -> None:
    """Python takes it for current after a second edit, of the same size, within one second."""
    folder = Path(importlib.util.cache_from_source(str(source))).parent
    for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
        with contextlib.suppress(OSError):
            compiled.unlink()
