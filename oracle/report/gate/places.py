"""Which reports are about a row's target, however each of them spells it."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from oracle.core import digests
from oracle.core.digests import OURS
from oracle.report.digests import stale
from oracle.report.runs import Run

if TYPE_CHECKING:
    from oracle.engine.targets import Target


@dataclass(frozen=True)
class Place:
    """A file or a module that a row names. Relative paths start at `root`."""

    target: Target
    root: Path

    @property
    def label(self) -> str:
        return self.target.label

    @cached_property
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
        if self._is_module(engine):
            installed = (kernel.version or "").partition("+")[0]
            return target.release in (None, release or installed, kernel.version)
        return self._is_file(run.file or kernel.target)

    def was_due(self, run: Run) -> bool:
        """Whether a run that loaded nothing may have meant this place, under another name."""
        kernel = run.kernel
        if kernel.sources or kernel.mode:
            return False
        engine, _, release = kernel.target.partition("@")
        if not kernel.target or (self._is_module(engine) and not release):
            return True
        if self.file is None:
            return False
        there = Path(os.path.realpath(self.root / kernel.target))
        if self.file.is_relative_to(there):
            return True
        module = kernel.target.replace(".", "/")
        if self.file.as_posix().endswith((f"/{module}.py", f"/{module}/__init__.py")):
            return True
        # A path as another working folder or another machine saw it.
        inside = os.path.relpath(self.file, self.root)
        tail = "/".join(part for part in PurePath(kernel.target).parts if part != "..")
        folders = [f"/{each}" for each in PurePath(inside).parents[:-1]]
        moved = any(f"/{tail}".endswith(each) or each.endswith(f"/{tail}") for each in folders)
        return moved and not os.access(there, os.F_OK)

    def stale(self, run: Run, pinned: bool = False) -> str | None:
        """The run's files are looked for around this file, wherever the check was started."""
        sources, file, own = run.kernel.sources, self.file, run.file
        if file and own and self._is_file(own):
            sources = {self._here(name, own, file): digest for name, digest in sources.items()}
        elif self.target.file:
            return "the report carries no digests of its code"
        kernel = replace(run.kernel, sources=sources)
        return stale(run.report, kernel, self.root, pinned or bool(self.target.release))

    def listing(self, run: Run) -> dict[str, str]:
        """What a check of a folder saw of each file in it, by that file's real path here."""
        seen = digests.under(digests.BESIDE, run.kernel.sources) if self.file else {}
        folder = os.path.dirname(self.file or "")  # noqa: PTH120
        return {os.path.normpath(f"{folder}/{name}"): each for name, each in seen.items()}

    def ops(self, listings: Iterable[dict[str, str]]) -> list[str] | None:
        """The ops of this file's kernels. None if only importing it would tell."""
        try:
            file = Path(self.target.file or "")
            now = digests.of_file(file)
            seen = [each[str(file)].split() for each in listings if str(file) in each]
            if current := [ops for digest, *ops in filter(None, seen) if digest == now]:
                return [op for ops in current for op in ops]
            return [] if all(map(_is_inert, ast.parse(file.read_bytes()).body)) else None
        except (OSError, SyntaxError, ValueError):
            return None

    def _is_module(self, name: str) -> bool:
        module = self.target.module or ""
        built_in = module.removeprefix("oracle.targets.").replace("_", "-")
        names = (self.label.partition("@")[0], module)
        return bool(module) and (name in names or ("." in module and name == built_in))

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

    def _here(self, key: str, own: str, file: Path) -> str:
        written = digests.WRITTEN if key.startswith(digests.WRITTEN) else ""
        name = key.removeprefix(written)
        if name.startswith(OURS) or not digests.files({name: ""}):
            return key
        beside = os.path.relpath(self.root / name, (self.root / own).parent)
        return written + os.path.relpath(file.parent / beside, self.root)


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it cannot declare a kernel, however that is spelt: it calls nothing when imported."""
    match statement:
        case ast.Import() | ast.ImportFrom():
            return True
        case ast.FunctionDef(decorator_list=[], args=arguments):
            return not any(isinstance(each, ast.Call) for each in ast.walk(arguments))
        case ast.Expr(value) | ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            return not any(isinstance(each, ast.Name) for each in ast.walk(value))
    return False
