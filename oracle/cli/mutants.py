"""`oracle audit --target`: the mutants of a user's Triton kernels that a check would not catch."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import sys
import time
from pathlib import Path

from rich.progress import track

from oracle.core.results import FORMAT, Exit
from oracle.declare import UsageError
from oracle.engine.finder import FoundKernel, KernelFinder
from oracle.engine.fork_server import ForkServer
from oracle.engine.settings import Settings
from oracle.report.text import printable
from oracle.report.writing import Output, reserved
from oracle.tools.mutants.hunt import Fate, Original, OriginalFails, fates, mutants_of

_STATUSES = ("killed", "survived", "invalid")
_MARK = r'\A\W*"format": \d+,\s*"effort": "\w+",[^{]*"mutants":'


def audit_target(targets: list[str], settings: Settings, out: Path | None) -> int:
    """Survivors are for the user to read, so a finished audit exits with 0."""
    file = Output(out / "mutants.json", _MARK) if out else None
    with reserved(out) if out else contextlib.nullcontext():
        return _audit(targets, settings, file)


def _audit(targets: list[str], settings: Settings, file: Output | None) -> int:
    started = time.monotonic()
    with ForkServer() as fork_server:
        originals = []
        for candidate in KernelFinder(fork_server, settings).candidates(targets):
            original = _checked(candidate)
            if isinstance(original, Exit):
                return original
            originals.append(original)
        if not (found := mutants_of(originals)):
            what = "has nothing to mutate in its Triton code"
            if not any(each.functions for each in originals):
                what = "launches no @triton.jit function, and only those are mutated"
            raise UsageError(f"{', '.join(targets)} {what}. `oracle check` takes any kernel")
        _say(f"Trying {len(found)} mutants.\n")
        results, tried, hidden = [], fates(originals, found), not sys.stdout.isatty()
        for fate in track(tried, "mutants", len(found), transient=True, disable=hidden):
            results.append(fate)
            if fate.status == "survived":
                _say(_survivor(fate))
    _say(_summary(results, time.monotonic() - started))
    if file:
        _write(file, results, settings, any(each.spec.interpreted for each in originals))
    return Exit.PASSED


def _checked(candidate: FoundKernel) -> Original | Exit:
    report = candidate.report
    name = f"{report.target}:{report.name}".removesuffix(":")
    if report.verdict == "load_error":
        raise UsageError(f"{name}: {report.reason}")
    try:
        original = Original.checked(candidate.spec) if candidate.spec else None
    except OriginalFails as failure:
        _say(f"FAIL  {name} fails as it is, so its mutants would tell nothing.\n  {failure}")
        _say("  Run `oracle check` on it, and mend or declare what that finds.")
        return Exit.FINDING
    if not original or not original.passed:
        _say(f"NOT RUN  {name}: {'no case was judged' if original else report.reason}")
        return Exit.NOT_CHECKED
    if original.functions:
        mode = "interpreted" if original.spec.interpreted else f"on {report.device}"
        _say(f"{name} passes {len(original.passed):,} cases, {mode}.")
    else:
        _say(f"{name} launches no Triton function.")
    return original


def _survivor(fate: Fate) -> str:
    mutant = fate.mutant
    place = f"{os.path.relpath(mutant.file)}:{mutant.line}:{mutant.column}"
    return f"SURVIVED  {place}  {mutant.kind}\n  - {mutant.before}\n  + {mutant.after}"


def _summary(results: list[Fate], seconds: float) -> str:
    counts = collections.Counter((fate.mutant.kind, str(fate.status)) for fate in results)
    totals = collections.Counter(fate.status for fate in results)
    lines = ["", f"{'':16}" + "".join(f"{status:>10}" for status in _STATUSES)]
    for kind in sorted({kind for kind, _ in counts}):
        lines.append(f"{kind:16}" + "".join(f"{counts[kind, each]:10}" for each in _STATUSES))
    valid = totals["killed"] + totals["survived"]
    lines.append(f"\nKilled {totals['killed']} of {valid} mutants in {seconds:.0f} s.")
    if totals["invalid"]:
        lines.append(f"{totals['invalid']} more did not compile, and are not counted.")
    if totals["survived"]:
        lines.append("A survivor changes no result, or is a slip that this check would not catch.")
    return "\n".join(lines)


def _write(file: Output, results: list[Fate], settings: Settings, interpreted: bool) -> None:
    fields = ("file", "line", "column", "kind", "before", "after")
    listed = [
        fate._asdict() | {name: getattr(fate.mutant, name) for name in fields} for fate in results
    ]
    record = {
        **{"format": FORMAT, "effort": settings.effort, "seed": settings.seed},
        "mode": "interpreted" if interpreted else "hardware",
        "mutants": [{key: each[key] for key in (*fields, *Fate._fields[1:])} for each in listed],
    }
    file.write(json.dumps(record, indent=2) + "\n")
    _say(f"Report: {file.path}")


def _say(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print("\n".join(map(printable, text.split("\n"))), flush=True)
