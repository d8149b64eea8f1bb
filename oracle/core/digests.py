"""Fingerprints of the code that a report is evidence about. No torch.

`KernelReport.sources` holds them. A key is the path of one of the project's files, the target's
own first, or it begins with one of the prefixes below.
"""

from __future__ import annotations

import functools
import hashlib
import os
import platform
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from oracle.core import syntax
from oracle.core.syntax import PACKAGE

OURS = "oracle:"  # a source file that ships with the oracle
OP = "op:"  # the code that draws and judges the cases of this op
INSTALLED = "package:"  # an installed package that is under test
LIBRARY = "library:"  # one that it merely runs on
OUTSIDE = "outside:"  # a file that belongs to the machine rather than to the project
WRITTEN = "written:"  # a file that the run read and also wrote: a cache, and no source
BESIDE = "beside:"  # a file of the folder that was checked: its digest, then its kernels' ops
MACHINE = "machine:"
_NO_FILE = (OP, INSTALLED, LIBRARY, OUTSIDE, WRITTEN, BESIDE, MACHINE)

# These, with all that they import, draw and judge the cases of every op.
MACHINERY = (
    *("declare.py", "core/registry.py", "engine/check.py"),
    *(f"engine/worker/{name}.py" for name in ("neighbours", "plan", "runner", "trials")),
)
_LARGE = 2**24


def files(sources: Mapping[str, str]) -> dict[str, str]:
    """The sources that are files of the project or of the oracle."""
    return {name: digest for name, digest in sources.items() if not name.startswith(_NO_FILE)}


def under(prefix: str, sources: Mapping[str, str]) -> dict[str, str]:
    return {name[len(prefix) :]: each for name, each in sources.items() if name.startswith(prefix)}


def of_file(path: Path) -> str:
    """The same whichever line ends a checkout has, unless it is too large to be text."""
    if path.stat().st_size < _LARGE:
        return of_bytes(path.read_bytes().replace(b"\r\n", b"\n"))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def of_outside(path: Path) -> str:
    """It is compared on the same machine only, so a large file's size and time will do."""
    facts = path.stat()
    return of_file(path) if facts.st_size < _LARGE else f"{facts.st_size}@{facts.st_mtime_ns}"


def of_bytes(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def of_machine() -> str:
    """The jobs of a CI service may share a host name, and each has an environment of its own."""
    job = [os.environ.get(name) for name in ("GITHUB_JOB", "CI_JOB_ID")]
    return of_bytes(ascii([platform.node(), *job]).encode())


@functools.cache
def of_checks() -> str:
    """The code that all ops share."""
    return _of_modules(_machinery())


@functools.cache
def of_op(op: str) -> str:
    """What our op of this name adds to that. A user's op adds nothing: it is among the sources."""
    return _of_modules(op_modules(op) - _machinery())


def op_modules(op: str) -> set[Path]:
    """The modules that define an op or a scenario, and all that they import."""
    scenarios = set(PACKAGE.glob("scenarios/**/*.py"))
    ours = [*PACKAGE.glob("ops/**/*.py"), *scenarios]
    homes = {path for path in ours if syntax.defines(path, op)}
    homes = homes or {path for path in ours if op in (path.stem, path.parent.name)}
    return syntax.with_imports(homes | scenarios if homes & scenarios else homes)


def listing(own: str, folder: Mapping[str, Collection[str]]) -> dict[str, str]:
    """For a kernel in the file `own`: each file of its folder, which has kernels of these ops."""
    return {
        BESIDE + os.path.relpath(file, Path(own).parent): " ".join([of_file(Path(file)), *ops])
        for file, ops in folder.items()
    }


def _machinery() -> set[Path]:
    roots = [*(PACKAGE / name for name in MACHINERY), *PACKAGE.glob("spec/**/*.py")]
    return syntax.with_imports(roots, outside=PACKAGE / "ops")


def _of_modules(paths: Iterable[Path]) -> str:
    return of_bytes("\n".join(sorted(syntax.module(path).code for path in paths)).encode())
