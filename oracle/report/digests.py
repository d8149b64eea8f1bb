"""Whether a report is still about the code that is here."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from oracle.core import digests, packages
from oracle.core.packages import Package, Stamp
from oracle.core.results import KernelReport, Report


def stale(report: Report, kernel: KernelReport, root: Path, pinned: bool = False) -> str | None:
    """Why the evidence is out of date, if it is. Relative paths start at `root`.

    `pinned` says that the run had packages of its own choice, which need not be this process's.
    """
    if not report.checks or not kernel.sources:
        return "the report carries no digests of its code"
    if report.checks != digests.of_checks():
        return "the oracle's checks have changed since the run"
    if kernel.op and kernel.sources.get(digests.OP + kernel.op) != digests.of_op(kernel.op):
        return f"the oracle's checks of {kernel.op} have changed since the run"
    here = kernel.sources.get(digests.MACHINE) == digests.of_machine()
    with_packages = _packages(kernel.sources, root, here, pinned or bool(kernel.python))
    return next(_files(kernel.sources, root, here), None) or next(with_packages, None)


def _files(sources: dict[str, str], root: Path, here: bool) -> Iterator[str]:
    """What is outside the project, or built in it, can only be compared on the run's machine."""
    written = digests.under(digests.WRITTEN, sources)
    for name, digest in digests.files(sources).items():
        ours = name.startswith(digests.OURS)
        path = (digests.PACKAGE if ours else root) / name.removeprefix(digests.OURS)
        if name in written or (now := _digest(path)) == digest:
            continue
        if here or ours or not _ignored_by_git(path, root):
            yield _changed(name.removeprefix(digests.OURS), now)
    for name, digest in digests.under(digests.OUTSIDE, sources).items() if here else ():
        now = _digest(Path(name), outside=True)
        if now != digest and digests.OUTSIDE + name not in written:
            yield _changed(name, now)


def _packages(sources: dict[str, str], root: Path, here: bool, pinned: bool) -> Iterator[str]:
    """Every package is compared where the run found it. One under test also with our own copy."""
    sites: dict[Path, dict[str, Package]] = {}
    for prefix in (digests.INSTALLED, digests.LIBRARY):
        tested = prefix == digests.INSTALLED
        ours = packages.by_name(map(Path, sys.path)) if tested and not pinned else {}
        for name, text in digests.under(prefix, sources).items():
            then = Stamp.read(text)
            if here and then.site and (site := root / then.site).is_dir():
                if site not in sites:
                    sites[site] = packages.by_name([site])
                if name not in sites[site]:
                    yield f"the package {name} was checked, and is no longer installed"
                elif (now := sites[site][name].stamp(tested, then.site)) != then:
                    yield _replaced(name, then, now)
            if name in ours and _anywhere(now := ours[name].stamp(True)) != _anywhere(then):
                yield _replaced(name, then, now)


def _anywhere(stamp: Stamp) -> tuple[str, str]:
    """Builds for different machines differ in their compiled files, and after the version's +."""
    return stamp.version.partition("+")[0], stamp.portable


def _replaced(name: str, then: Stamp, now: Stamp) -> str:
    versions = f": it was {then.version}, and is {now.version}" * (then.version != now.version)
    return f"the package {name} has changed since the run{versions}"


def _changed(name: str, digest: str | None) -> str:
    return f"{name} has changed since the run" if digest else f"{name} was checked, and is not here"


def _digest(path: Path, outside: bool = False) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return digests.of_outside(path) if outside else digests.of_file(path)
    return None


def _ignored_by_git(path: Path, root: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        command = ["git", "check-ignore", "--quiet", "--", str(path)]
        return subprocess.run(command, cwd=root, capture_output=True).returncode == 0
    return False
