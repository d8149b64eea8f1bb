"""Findings and verdicts as plain text. The first word of each is its status."""

from __future__ import annotations

import re
import shlex
import textwrap
from pathlib import Path

from oracle.core.layers import in_short
from oracle.core.results import SANITIZERS, Finding, KernelReport, Report

STATUS = {
    "pass": "PASS",
    "fail": "FAIL",
    "load_error": "ERROR",
    "not_run": "NOT RUN",
    "incomplete": "INCOMPLETE",
}
_NEED = {True: " (no case needed it)", False: " (needed)", None: ""}
_TRACE_LINES = 24
_BRANCHES = 4
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def finding_text(kernel: KernelReport, finding: Finding, out: Path | None = None) -> str:
    """A known finding gets its reason and its count, and any other all that is known of it."""
    title = f"{_status(finding)}  {kernel.name}  {kernel.op}  {finding.law}  {_where(kernel)}"
    if finding.known:
        return _block(title, [f"{finding.cause}, {_taken(kernel, finding)}: {finding.known}"])
    lines = [
        finding.headline,
        *([f"Smallest case: {finding.smallest}"] if finding.smallest else []),
    ]
    lines += finding.details
    lines += [f"Autotune: {', '.join(finding.trial.autotune)}"] if finding.trial.autotune else []
    lines += [f"| {line}" for line in finding.traceback.splitlines()[-_TRACE_LINES:]]
    if finding.remedy:
        lines.append(f"If that is by design, declare it: {finding.remedy}")
    lines.append(f"Cause: {finding.cause}")
    if out and finding.case_file:
        lines.append(f"Replay: {replay_command(kernel, out / finding.case_file)}")
    if out and finding.script_file:
        lines.append(f"Script: {out / finding.script_file}")
    return _block(title, lines)


def causes_text(report: Report) -> str:
    """One line for each cause, the known ones last."""
    found = [(kernel, finding) for kernel in report.kernels for finding in kernel.findings]
    lines = [
        f"{_status(finding):<6}  {kernel.target}:{kernel.name}  {finding.cause}"
        f"  {_taken(kernel, finding)}: {' '.join((finding.known or finding.headline).split())}"
        for kernel, finding in sorted(found, key=lambda pair: bool(pair[1].known))
    ]
    return _block("Causes", lines) if lines else ""


def printed_text(kernel: KernelReport, text: str) -> str:
    return _block(f"{kernel.name} printed:", text.splitlines())


def replay_command(kernel: KernelReport, case: Path) -> str:
    python = ["--python", kernel.python] if kernel.python else []
    return shlex.join(["oracle", "replay", str(case), *python])


def verdict_text(kernel: KernelReport) -> str:
    """The verdict, and all that it does not cover."""
    name = ":".join(filter(None, (kernel.target, kernel.name)))
    title = "  ".join(filter(None, (STATUS[kernel.verdict], name, kernel.op, _where(kernel))))
    lines = [kernel.reason] if kernel.reason else []
    if kernel.cases:
        result = f"worst error {kernel.worst_share:.0%} of its bound"
        if kernel.findings:
            known = len(kernel.findings) - len(kernel.unexpected)
            result = _count(len(kernel.findings), "finding") + (
                f" ({known} known)" if known else ""
            )
        elif kernel.mode == "compiled only":
            result = "none of them run: no value was checked"
        seconds = f" in {kernel.seconds:.0f} s" if kernel.seconds else ""
        lines.insert(0, f"{_count(kernel.cases, 'case')}{seconds}, {result}")
    traits = [name if held else f"not {name}" for name, held in sorted(kernel.traits.items())]
    unchecked = [
        *(
            [f"{kernel.refused_share:.0%} of cases refused ({'; '.join(list(kernel.refused)[:3])})"]
            if kernel.refused
            else []
        ),
        *(
            [f"{_count(kernel.out_of_memory, 'case')} out of memory"]
            if kernel.out_of_memory
            else []
        ),
    ]
    unchecked += [f"{law} (its control never held)" for law, n in kernel.laws.items() if not n]
    watched = [f"{x} {kernel.laws[law]}" for law, x in SANITIZERS.items() if law in kernel.laws]
    tuned = sum(map(bool, kernel.configurations.values()))
    notes = {
        "Cases under compute-sanitizer": watched,
        "Autotune": [f"{tuned} of {len(kernel.configurations)} configurations judged"]
        * (tuned > 0),
        "Judge": [kernel.judge] if kernel.judge else [],
        "Traits": traits,
        "Waived": [name + _NEED[kernel.tolerates.get(name)] for name in kernel.waived],
        "Compiled for": kernel.compiled_for,
        "Not checked": unchecked,
        "Not applicable": kernel.not_applicable,
        "Untested": kernel.untested,
        "Aimed at": list(map(str, sorted(kernel.constants))),
        "Rare paths, given more cases": kernel.rare_paths,
        "Branches not seen taken": [] if kernel.findings else _untaken(kernel),
        "Not reached": [] if kernel.findings else _grouped(kernel.not_reached),
    }
    if kernel.cases:
        lines += [f"{label}: {', '.join(items)}" for label, items in notes.items() if items]
        lines += [f"Note: {note}" for note in kernel.notes]
    return _block(title, lines)


def gone_text(report: Report) -> str:
    """The known failures whose saved cases pass. One shard cannot tell that no other fails."""
    gone = {f"{k.target} {cause}": None for k in report.kernels for cause in k.no_longer_failing}
    title = "GONE  known failures that are no longer found: their saved cases pass"
    return _block(title, list(gone)) if gone and not report.shard and not report.scope else ""


def summary_text(report: Report) -> str:
    verdicts = [kernel.verdict for kernel in report.kernels]
    counts = [
        f"{verdicts.count(each)} {each.replace('_', ' ')}" for each in STATUS if each in verdicts
    ]
    interrupted = "Interrupted. " if report.interrupted else ""
    kernels = f"{_count(len(verdicts), 'kernel')} in {report.seconds:.0f} s"
    kernels += f" (shard {report.shard})" if report.shard else ""
    return f"{interrupted}{kernels}: {', '.join(counts) or 'none ran'}{in_short(report.layers)}"


def printable(text: str) -> str:
    """A kernel's words stay text: nothing in them can steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _status(finding: Finding) -> str:
    """A hazard is what `assumes` can waive, whether it ends in a wrong value or otherwise."""
    hazard = finding.hazards or finding.kind == "hazard"
    return "KNOWN" if finding.known else "HAZARD" if hazard else "FAIL"


def _taken(kernel: KernelReport, finding: Finding) -> str:
    return f"in {finding.failures:,} of {_count(max(kernel.cases, finding.failures), 'case')}"


def _where(kernel: KernelReport) -> str:
    return f"{kernel.mode}: {kernel.device}" if kernel.mode else ""


def _untaken(kernel: KernelReport) -> list[str]:
    lines = [line for line, taken in kernel.branches.items() if not taken]
    more = len(lines) - _BRANCHES
    return lines[:_BRANCHES] + [f"and {more} more"] * (more > 0)


def _grouped(goals: list[str]) -> list[str]:
    """head_size=64 and head_size=80 as "head_size 64 80"."""
    groups: dict[str, list[str]] = {}
    for goal in goals:
        axis, _, value = goal.partition("=")
        groups.setdefault(axis, []).append(value.replace(", ", "/").strip("()"))
    return [" ".join([axis, *values]).strip() for axis, values in groups.items()]


def _block(title: str, lines: list[str]) -> str:
    return printable("\n".join([title.rstrip(), *(textwrap.indent(line, "  ") for line in lines)]))


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
