"""report.json and the saved cases."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

from oracle.core import typed
from oracle.core.results import FORMAT, MATCHES, Finding, KernelReport, Report, SavedCase, Trial
from oracle.declare import UsageError

MAX_CASE_BYTES = typed.MAX_BYTES
MAX_REPEATS = 100_000
# A case file has these keys beside the fields of its case.
_ENVELOPE = ("format", "op", "target", "kernel", "law", "finding", "digest", "before", "repeats")


class Folder:
    """Where a run leaves its report. Files of earlier runs stay, unless they share a name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names: set[str] = set()
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise UsageError(
                f"cannot write to {path} ({error.strerror}); choose another --out"
            ) from None
        self._earlier: list[SavedCase] = []
        saved = filter(Path.is_file, path.glob("cases/*.json"))
        for file in sorted(saved, key=lambda each: each.stat().st_mtime_ns):  # as they were found
            with contextlib.suppress(UsageError):  # `oracle replay` says what is wrong with it
                self._earlier.append(read_case(file))

    def save(self, kernel: KernelReport, finding: Finding) -> None:
        """Write a finding's case and script, and note in the finding where they are."""
        name = base = re.sub(r"[^\w.-]+", "-", f"{kernel.name}-{finding.cause}")[:150]
        while name in self._names:
            name = f"{base}-{len(self._names) + 1}"
        self._names.add(name)
        trial = finding.trial
        envelope = {
            "format": FORMAT,
            "op": kernel.op,
            "target": kernel.target,
            "kernel": kernel.name,
            "law": trial.law,
            "finding": finding.headline,
            "digest": finding.digest,
        }
        state = {"before": trial.before} if trial.before else {}
        repeats = {"repeats": trial.repeats} if trial.repeats > 1 else {}
        fields = envelope | trial.case | state | repeats
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
        for file, encoded in finding.files.items():
            self.put(f"cases/{Path(file).name}", base64.b64decode(encoded))
        finding.case_file = self.put(f"cases/{name}.json", "{\n" + ",\n".join(lines) + "\n}\n")
        if finding.script:
            finding.script_file = self.put(f"scripts/{name}.py", finding.script)

    def earlier(self, kernel: KernelReport) -> list[Trial]:
        """The cases that runs before this one saved here for the kernel."""
        spec = f"{kernel.target}:{kernel.name}"
        return [each.trial for each in self._earlier if (each.target, each.op) == (spec, kernel.op)]

    def write(self, report: Report) -> None:
        for kernel in report.kernels:
            for finding in kernel.findings:
                if not finding.case_file:
                    self.save(kernel, finding)
        self.put("report.json", json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n")

    def put(self, name: str, contents: str | bytes) -> str:
        """All of the file, or none of it."""
        path = self.path / name
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(exist_ok=True)
            draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)
            draft.replace(path)
        except OSError as error:
            raise UsageError(
                f"cannot write {path} ({error.strerror}); choose another --out"
            ) from None
        return name


def read_report(path: Path) -> Report:
    """A report.json of this release or an earlier one."""
    fields = typed.read_json(path, "a report")
    typed.check_format(fields, FORMAT, path, "a report")
    for key in ("kernels", "interrupted", "errors", "effort"):
        if key not in fields:
            raise UsageError(f"{path} is not a whole report: the key {key!r} is missing")
    return typed.structure(Report, fields, str(path))


def read_case(path: Path) -> SavedCase:
    """The envelope of a case file. The op checks the case's own fields."""
    fields = typed.read_json(path, "a case")
    if "format" not in fields or not isinstance(fields.get("op"), str):
        raise UsageError(
            f'{path} is not a case: it needs "format" and "op". Look in the folder cases/'
        )
    typed.check_format(fields, FORMAT, path, "a case")
    before, repeats = fields.get("before", []), fields.get("repeats", 1)
    texts = [fields.get(key, "") for key in ("target", "kernel", "law", "digest")]
    if (
        not all(isinstance(text, str) for text in texts)
        or not isinstance(before, list)
        or not all(isinstance(case, dict) for case in before)
        or type(repeats) is not int
        or not 1 <= repeats <= MAX_REPEATS
    ):
        raise UsageError(
            f"{path} is damaged: one of {', '.join(_ENVELOPE[2:])} is invalid; save it again"
        )
    target, kernel, law, digest = texts
    case = {key: value for key, value in fields.items() if key not in _ENVELOPE}
    spec = f"{_relocated(target, path)}:{kernel}" if target and kernel else target
    return SavedCase(
        str(path), fields["op"], Trial(law or MATCHES, case, before, repeats), spec, digest
    )


def _relocated(target: str, case: Path) -> str:
    """A relative target that is not found from here is looked for above the case file."""
    if not target.endswith(".py") or Path(target).exists():
        return target
    found = (folder / target for folder in case.resolve().parents)
    return str(next(filter(Path.exists, found), target))
