"""Kernels against laws and traits: what the page, JUnit and the conformance table all show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oracle.core.results import MATCHES, Finding, KernelReport
from oracle.report.runs import Run


class Cell(NamedTuple):
    """One law of one kernel. `state` is fail, known, pass, ran or none.

    A law has only `ran` if the kernel has no clean pass: its cases may have failed, and been filed
    under another law's finding.
    """

    state: str
    cases: int
    findings: list[Finding]


def status(run: Run) -> str:
    """The verdict, but no plain pass for a run that was cut short or has known findings."""
    kernel, report = run.kernel, run.report
    if kernel.unexpected:
        return "fail"
    if kernel.verdict != "pass":
        return kernel.verdict
    if report.interrupted or report.errors:
        return "incomplete"
    return "known" if kernel.findings else "pass"


def reason(run: Run) -> str | None:
    if run.kernel.reason or status(run) != "incomplete":
        return run.kernel.reason
    return "the run was interrupted" if run.report.interrupted else "the oracle met an error"


def laws(runs: Iterable[Run]) -> list[str]:
    """Those that apply to the most kernels first."""
    names = [
        law
        for kernel in (run.kernel for run in runs)
        for law in {*kernel.laws, *(finding.law for finding in kernel.findings)}
    ]
    return sorted(set(names), key=lambda law: (law != MATCHES, -names.count(law), law))


def cell(run: Run, law: str) -> Cell:
    findings = [each for each in run.kernel.findings if each.law == law]
    cases = run.kernel.laws.get(law, 0)
    if findings:
        return Cell("known" if all(each.known for each in findings) else "fail", cases, findings)
    return Cell("none" if not cases else "pass" if status(run) == "pass" else "ran", cases, [])


def traits(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.kernel.traits})


def hazards(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in (*run.kernel.waived, *run.kernel.tolerates)})


def assumption(kernel: KernelReport, hazard: str) -> str:
    """Whether the kernel needs what it assumes. Empty if it does not assume it."""
    if hazard in kernel.tolerates:
        return "not needed" if kernel.tolerates[hazard] else "needed"
    return "not measured" if hazard in kernel.waived else ""


def gaps(kernel: KernelReport) -> list[str]:
    """What a pass of this kernel does not cover."""
    share = f"{kernel.refused_share:.0%}" if kernel.refused_share >= 0.01 else "under 1%"
    reasons = "; ".join(sorted(kernel.refused, key=lambda each: -kernel.refused[each])[:3])
    notes = {
        f"{kernel.cases:,} of {kernel.planned:,} planned cases judged": kernel.cases
        < kernel.planned,
        f"{share} of cases refused: {reasons}": kernel.refused or kernel.refused_share,
        f"cases out of memory: {kernel.out_of_memory:,}": kernel.out_of_memory,
        f"waived: {', '.join(kernel.waived)}": kernel.waived,
        f"not reached: {'; '.join(kernel.not_reached)}": kernel.not_reached,
    }
    if kernel.mode == "compiled only":
        return ["no value was checked"]
    return [note for note, applies in notes.items() if applies]


def where(kernel: KernelReport) -> str:
    chips = f", compiled for {', '.join(kernel.compiled_for)}" if kernel.compiled_for else ""
    return f"{kernel.mode} on {kernel.device}{chips}" if kernel.mode else "not run"
