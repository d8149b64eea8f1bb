"""report.json and the saved cases."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oracle.core import typed
from oracle.core.results import (
    ENVELOPE,
    FORMAT,
    MATCHES,
    Finding,
    KernelReport,
    Report,
    SavedCase,
    Trial,
)
from oracle.declare import UsageError
from oracle.report.writing import Output, create, require_folder

MAX_CASE_BYTES = typed.MAX_BYTES
MAX_REPEATS = 100_000
REPORT_MARK = r'\A\W*"format": ?\d+,\s*"oracle":'
_TEXTS = ("target", "target_file", "kernel", "law", "digest")
_SEAL = b"\n# A check replaces this script only while the text above has this digest: "


class _Stored(NamedTuple):
    """A case file, and the kernel that it was found on."""

    case: SavedCase
    target: str  # as it was typed
    file: Path | None  # of that target, resolved
    kernel: str

    def belongs_to(self, kernel: KernelReport) -> bool:
        """A file is the same target under any spelling, and a module under its name too."""
        if (self.kernel, self.case.op) != (kernel.name, kernel.op):
            return False
        if self.file and self.file == _file_of(kernel):
            return True
        return self.target == kernel.target and not (self.file and _existing(kernel.target))


class Folder:
    """Where a run leaves its cases and scripts. A case that is there is never replaced."""

    def __init__(self, path: Path, run: Path | None = None) -> None:
        """`run` is the folder of the whole run, if this is one test's."""
        self.path = path
        for folder in (path, path / "cases", path / "scripts"):
            require_folder(folder)
        self._earlier = list(_stored_under(run or path))

    def earlier(self, kernel: KernelReport) -> list[Trial]:
        """The cases that runs before this one saved for the kernel, each once."""
        trials = (each.case.trial for each in self._earlier if each.belongs_to(kernel))
        return list({repr(trial): trial for trial in trials}.values())

    def save(self, kernel: KernelReport, finding: Finding) -> None:
        """Write a finding's case and script, and note in the finding where they are."""
        cases = self.path / "cases"
        for file, encoded in finding.files.items():  # each is named by its digest
            create(cases / Path(file).name, base64.b64decode(encoded))
        name = re.sub(r"[^\w.-]+", "-", f"{kernel.name}-{finding.cause}")[:150]
        text = _case_text(kernel, finding, cases)
        case = next(
            path
            for path in _numbered(cases, name, "-", ".json")
            if create(path, text) or _holds(path, kernel, finding)
        )
        finding.case_file = f"cases/{case.name}"
        if finding.script:
            places = _numbered(self.path / "scripts", case.stem, ".", ".py")
            script = next(path for path in places if _put_script(path, finding.script))
            finding.script_file = f"scripts/{script.name}"


def _numbered(folder: Path, name: str, joint: str, suffix: str) -> Iterator[Path]:
    yield folder / f"{name}{suffix}"
    yield from (folder / f"{name}{joint}{number}{suffix}" for number in itertools.count(2))


def _case_text(kernel: KernelReport, finding: Finding, folder: Path) -> str:
    """The target's file is named from the case's folder, so that a project can move whole."""
    trial, file = finding.trial, _file_of(kernel)
    fields = {
        "format": FORMAT,
        "op": kernel.op,
        "target": kernel.target,
        **({"target_file": os.path.relpath(file, folder.resolve())} if file else {}),
        "kernel": kernel.name,
        "law": trial.law,
        "finding": finding.headline,
        **({} if finding.when is None else {"when": finding.when}),
        "digest": finding.digest,
        **trial.case,
        **({"before": trial.before} if trial.before else {}),
        **({"repeats": trial.repeats} if trial.repeats > 1 else {}),
        **({"autotune": trial.autotune} if trial.autotune else {}),
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _holds(path: Path, kernel: KernelReport, finding: Finding) -> bool:
    """Whether this file is the finding's case already."""
    with contextlib.suppress(UsageError):
        stored = _read_stored(path)
        same = (stored.case.trial, stored.case.digest) == (finding.trial, finding.digest)
        when = typed.read_record(path, "a case").get("when")
        return same and finding.when in (None, when) and stored.belongs_to(kernel)
    return False


def _put_script(path: Path, script: str) -> bool:
    """False if a file that someone has written or edited is in the way."""
    text = script.encode(errors="backslashreplace")
    if create(path, _sealed(text)):
        return True
    with contextlib.suppress(OSError):
        if (old := path.read_bytes()) in (text, _sealed(text)):
            return True
        if old == _sealed(old.rpartition(_SEAL)[0]):
            Output(path, "kernel-oracle").write(_sealed(text))
            return True
    return False


def _sealed(text: bytes) -> bytes:
    return text + _SEAL + hashlib.sha256(text).hexdigest()[:16].encode() + b"\n"


def _stored_under(folder: Path) -> Iterator[_Stored]:
    """The cases of a run and of its pytest tests, in the order in which they were found."""
    tests = sorted(each.parent for each in folder.glob("*/report.json"))
    for place in (folder, *tests):
        files = filter(Path.is_file, place.glob("cases/*.json"))
        for file in sorted(files, key=lambda each: (each.stat().st_mtime_ns, each)):
            try:
                yield _read_stored(file)
            except UsageError as error:
                logging.getLogger("oracle").warning("oracle: a saved case is not run: %s", error)


def _file_of(kernel: KernelReport) -> Path | None:
    """The file that a target stands for. A module's is among the kernel's sources."""
    module = kernel.target.replace(".", "/")
    endings = (f"/{module}.py", f"/{module}/__init__.py")
    sources = (name for name in kernel.sources if f"/{name}".endswith(endings))
    return next(filter(None, map(_existing, (kernel.target, *sources))), None)


def _existing(name: str | Path) -> Path | None:
    """Resolved, if it is a file. `os.path` does not raise for a name that cannot be one."""
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path).resolve() if os.path.isfile(path) else None  # noqa: PTH113


def read_report(path: Path) -> Report:
    """A report.json of this release or an earlier one."""
    fields = typed.read_record(path, "a report")
    typed.check_format(fields, FORMAT, path, "a report")
    for key in ("kernels", "interrupted", "errors", "effort"):
        if key not in fields:
            raise UsageError(f"{path} is not a whole report: the key {key!r} is missing")
    return typed.structure(Report, fields, str(path))


def read_case(path: Path) -> SavedCase:
    """The envelope of a case file. The op checks the case's own fields."""
    return _read_stored(path).case


def _read_stored(path: Path) -> _Stored:
    fields = typed.read_record(path, "a case")
    if "format" not in fields or not isinstance(fields.get("op"), str):
        raise UsageError(
            f'{path} is not a case: it needs "format" and "op". Look in the folder cases/'
        )
    typed.check_format(fields, FORMAT, path, "a case")
    before, repeats = fields.get("before", []), fields.get("repeats", 1)
    texts, autotune = [fields.get(key, "") for key in _TEXTS], fields.get("autotune", [])
    if (
        not isinstance(autotune, list)
        or not all(isinstance(text, str) for text in (*texts, *autotune))
        or not isinstance(before, list)
        or not all(isinstance(case, dict) for case in before)
        or type(repeats) is not int
        or not 1 <= repeats <= MAX_REPEATS
    ):
        raise UsageError(
            f"{path} is damaged: one of {', '.join(ENVELOPE[2:])} is invalid; save it again"
        )
    target, target_file, kernel, law, digest = texts
    case = {key: value for key, value in fields.items() if key not in ENVELOPE}
    file = _located(target, target_file, path.resolve())
    moved = target.endswith(".py") and file and file != _existing(target)
    spec = f"{file if moved else target}:{kernel}" if target and kernel else target
    trial = Trial(law or MATCHES, case, before, repeats, autotune)
    return _Stored(SavedCase(str(path), fields["op"], trial, spec, digest), target, file, kernel)


def _located(target: str, target_file: str, case: Path) -> Path | None:
    """If the case does not lead to its target, that is looked for here and above the case."""
    places: list[str | Path] = [case.parent / target_file]
    if target.endswith(".py"):
        places += [target, *(folder / target for folder in case.parents)]
    return next(filter(None, map(_existing, places)), None)
