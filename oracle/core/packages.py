"""Installed packages, as their RECORD files describe them. Nothing is imported."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import re
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from oracle.core import digests

SITES = ("site-packages", "dist-packages")
_ENTRY = re.compile(r'^"?(?!\.\./)(.+?)"?,sha256=([\w-]+),', re.MULTILINE)
_TOP = re.compile(r'\n"?([^/,.\n]+)')
_COMPILED = re.compile(r"\.(so(\.[\d.]+)?|pyc|pyd|dylib|dll|a|o|cubin)$")


class Stamp(NamedTuple):
    """What a report keeps of a package. `portable` leaves out what two builds may differ in."""

    version: str
    record: str
    portable: str
    site: str

    def __str__(self) -> str:
        return " ".join(self)

    @classmethod
    def read(cls, text: str) -> Stamp:
        return cls(*[*text.split(" ", 3), "", "", ""][:4])


@dataclass(frozen=True)
class Package:
    """`info` is its `.dist-info` folder."""

    info: Path

    @functools.cached_property
    def name(self) -> str:
        return re.sub(r"[-_.]+", "-", self.info.stem.rpartition("-")[0]).lower()

    @property
    def version(self) -> str:
        return self.info.stem.rpartition("-")[2]

    @functools.cached_property
    def record(self) -> str:
        with contextlib.suppress(OSError):
            return "\n" + (self.info / "RECORD").read_text("utf-8", "replace")
        return ""

    @functools.cached_property
    def origin(self) -> Path | None:
        """The folder that it was installed from, as by `pip install .`."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            direct = json.loads((self.info / "direct_url.json").read_bytes())
            if "dir_info" in direct:
                return Path(urllib.parse.unquote(urllib.parse.urlsplit(direct["url"]).path))
        return None

    def stamp(self, closely: bool, site: str = "") -> Stamp:
        """`closely` also notices a file that was edited where it is installed."""
        if not closely:
            return Stamp(self.version, digests.of_bytes(self.record.encode()), "-", site)
        own = f"{self.info.name}/"
        entries = sorted(
            each for each in _ENTRY.findall(self.record) if not each[0].startswith(own)
        )
        installed = (self.info / "RECORD").stat().st_mtime if entries else 0
        whole = [(name, self._hash(name, known, installed)) for name, known in entries]
        portable = [each for each in whole if not _COMPILED.search(each[0])]
        record, sources = (digests.of_bytes(ascii(each).encode()) for each in (whole, portable))
        return Stamp(self.version, record, sources, site)

    def _hash(self, name: str, recorded: str, installed: float) -> str:
        path = self.info.parent / name
        try:
            if path.stat().st_mtime <= installed:
                return recorded
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return "missing"
        return base64.urlsafe_b64encode(digest).decode().rstrip("=")


class Site:
    """A folder that packages are installed in."""

    def __init__(self, folder: Path) -> None:
        self.packages = [Package(info) for info in sorted(folder.glob("*.dist-info"))]

    def owner(self, file: str) -> Package | None:
        """The package that installed this file, whose path starts at the folder."""
        top = re.split(r"[/.]", file)[0]
        likely = top.lower().replace("_", "-")
        for each in self.packages:  # which mostly saves reading every RECORD
            if (
                each.name.startswith(likely) or each.name in likely
            ) and f"\n{file}," in each.record:
                return each
        sharing = self._by_top.get(top, [])
        if len(sharing) > 1:  # a namespace
            sharing = [each for each in sharing if f"\n{file}," in each.record]
        return sharing[0] if sharing else None

    @functools.cached_property
    def _by_top(self) -> dict[str, list[Package]]:
        found: dict[str, list[Package]] = {}
        for package in self.packages:
            for top in set(_TOP.findall(package.record)):
                found.setdefault(top, []).append(package)
        return found


def by_name(folders: Iterable[Path]) -> dict[str, Package]:
    """As on `sys.path`, the first folder that has a package decides."""
    return {each.name: each for folder in [*folders][::-1] for each in Site(folder).packages}
