"""The file of known failures: findings that are shown and saved, and do not fail a run."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from oracle.core import typed
from oracle.core.results import Finding, KernelReport, Mode
from oracle.declare import UsageError


@dataclass(frozen=True)
class Entry:
    """One `[[known]]` table."""

    target: str
    cause: str
    reason: str
    version: str | None = None
    kernel: str | None = None
    mode: Mode | None = None
    link: str | None = None


@dataclass(frozen=True)
class _File:
    known: list[Entry] = field(default_factory=list)


class Known:
    """The entries of a file. Without one, nothing is known."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.entries: list[Entry] = []
        self._folder = Path(path or "").parent
        if path is not None:
            self.entries = typed.structure(_File, typed.read_toml(Path(path)), str(path)).known
        for number, entry in enumerate(self.entries, 1):
            _validate(entry, f"{path}: known {number}")

    def reasons(self, kernel: KernelReport) -> dict[str, str]:
        """Why each cause is accepted of this kernel, in its version and mode."""
        return {
            entry.cause.strip().lower(): " ".join(filter(None, (entry.reason.strip(), entry.link)))
            for entry in self.entries
            if self._applies(entry, kernel)
        }

    def reason(self, kernel: KernelReport, finding: Finding) -> str | None:
        """Why this finding is accepted of the kernel, if it is."""
        return self.reasons(kernel).get(finding.cause)

    def _applies(self, entry: Entry, kernel: KernelReport) -> bool:
        place, release, name = _parts(entry.target)
        return (
            self._same_place(place, _parts(kernel.target)[0])
            and all(
                each.strip().lower() == kernel.name.lower() for each in {name, entry.kernel} if each
            )
            and all(_admits(each, kernel.version) for each in {release, entry.version} if each)
            and entry.mode in (None, kernel.mode)
        )

    def _same_place(self, listed: str, actual: str) -> bool:
        """A path may be relative to the file or to the working folder, and may be a folder."""
        if not Path(actual).is_file():
            return listed.lower() == actual.lower()
        listed = listed.replace("\\", "/")
        places = (Path(listed).expanduser().resolve(), (self._folder / listed).resolve())
        return any(map(Path(actual).resolve().is_relative_to, places))


def _parts(target: str) -> tuple[str, str, str]:
    """`place[@release][:kernel]`."""
    place, _, name = target.strip().rpartition(":")
    place, name = (
        (place, name) if place and name.replace(".", "_").isidentifier() else (target.strip(), "")
    )
    engine, _, release = place.rpartition("@")
    is_release = engine and release[:1].isdigit() and not release.endswith(".py")
    return (engine, release, name) if is_release else (place, "", name)


def _admits(versions: str, version: str | None) -> bool:
    """Raises `ValueError` for `versions` that are no specifier."""
    from packaging.specifiers import SpecifierSet  # a worker imports this module, and may lack it

    versions = versions.strip()
    specifier = SpecifierSet(versions if versions[:1] in "<>=!~" else f"=={versions}")
    with contextlib.suppress(ValueError):  # a version such as "unknown"
        return specifier.contains(version or "", prereleases=True)
    return False


def _validate(entry: Entry, where: str) -> None:
    for key in ("target", "cause", "reason"):
        if not getattr(entry, key).strip():
            raise UsageError(f"{where}: {key} is empty")
    for versions in filter(None, (entry.version, _parts(entry.target)[1])):
        try:
            _admits(versions, None)
        except ValueError:
            raise UsageError(
                f'{where}: {versions!r} is no version. Write "0.35.0", "0.35.*" or ">=0.30,<0.36"'
            ) from None
