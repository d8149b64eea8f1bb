"""Which reports are about a row's target, however each of them spells it."""

from __future__ import annotations

import ast
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from oracle.core.digests import OURS
from oracle.report.digests import stale
from oracle.report.runs import Run

if TYPE_CHECKING:
    from oracle.engine.targets import Target

_DECLARED = re.compile(r"(?:\boracle\.|(?<![\w.]))kernel\((?:'(\w+)')?")


@dataclass(frozen=True)
class Place:
    """A file or a module that a row names. Relative paths start at `root`."""

    target: Target
    root: Path

    @property
    def file(self) -> Path | None:
        """Its source, unless it is built in or installed."""
        if self.target.file:
            return Path(self.target.file)
        name = (self.target.module or "").replace(".", "/")
        files = [f"{top}{name}{end}" for top in ("", "src/") for end in (".py", "/__init__.py")]
        found = next(filter(Path.is_file, map(self.root.joinpath, files)), None)
        return found.resolve() if found and self.target.module == self.target.label else None

    def holds(self, run: Run) -> bool:
        """A row without a release takes any release of its engine."""
        target, kernel = self.target, run.kernel
        engine, _, release = kernel.target.partition("@")
        if target.module and engine in (target.label.partition("@")[0], target.module):
            installed = (kernel.version or "").partition("+")[0]
            return target.release in (None, release or installed, kernel.version)
        return self._is_file(next(iter(kernel.sources), kernel.target))

    def stale(self, run: Run) -> str | None:
        """The run's files are looked for around this file, wherever the check was started."""
        sources, file = run.kernel.sources, self.file
        own = next(iter(sources), "")
        if file and self._is_file(own):
            sources = {self._here(name, own, file): digest for name, digest in sources.items()}
        return stale(run.report, replace(run.kernel, sources=sources), self.root)

    def declared_ops(self) -> list[str | None]:
        """The ops of a file that no report mentions, read and not imported. None stands for any."""
        try:
            statements = ast.parse(Path(self.target.file or "").read_bytes()).body
        except (OSError, SyntaxError, ValueError):
            return [None]
        ops: list[str | None] = []
        while statements:
            each = statements.pop()
            if isinstance(each, ast.If | ast.Try | ast.With):
                statements += each.body + getattr(each, "orelse", [])
            made = getattr(each, "decorator_list", [each] if isinstance(each, ast.Assign) else [])
            ops += [op or None for part in made for op in _DECLARED.findall(ast.unparse(part))]
        return ops

    def _is_file(self, name: str) -> bool:
        """The same file, or its path as another folder or machine saw it. Digests then decide."""
        file, there = self.file, self.root / name
        if file is None or name.startswith(OURS):
            return False
        if os.path.realpath(there) == str(file):
            return True
        if not PurePath(name).is_absolute() and os.access(there, os.F_OK):
            return False
        ours, theirs = (
            [part for part in reversed(PurePath(each).parts) if part != ".."]
            for each in (os.path.relpath(file, self.root), name)
        )
        return bool(theirs) and all(a == b for a, b in zip(ours, theirs, strict=False))

    def _here(self, name: str, own: str, file: Path) -> str:
        if name.startswith(OURS):
            return name
        beside = os.path.relpath(self.root / name, (self.root / own).parent)
        return os.path.relpath(file.parent / beside, self.root)
