"""What counts as a judged case, and why a kernel with no finding may still not pass."""

from __future__ import annotations

from oracle.core.results import MATCHES, KernelReport, Outcome, Trial, Verdict

NO_HARDWARE = "hardware is required, and it would run in an interpreter or on the CPU"
COMPILED_ONLY = "it compiles, but cannot run here, so no value was checked; see --compile-only"


class CannotRun(Exception):
    """What was asked for cannot be done with this kernel here. The message says why."""


def give(report: KernelReport, verdict: Verdict, reason: str | None = None) -> None:
    """Every verdict is given here. A finding makes it a failure, unless the run was misused."""
    failed = report.unexpected and verdict != "load_error"
    report.verdict, report.reason = "fail" if failed else verdict, reason


def told_anything(report: KernelReport) -> bool:
    """False if no case was judged, or if the kernel refused all but cases that show nothing."""
    return report.cases > (report.vacuous if report.refused and report.judged_too_few else 0)


def tally(report: KernelReport, trial: Trial, outcome: Outcome) -> None:
    """Count one outcome. Only a case that was judged is a case."""
    report.out_of_memory += outcome.status == "out of memory"
    if outcome.status not in ("passed", "failed"):
        return
    report.cases += 1
    law = MATCHES if outcome.unproved else trial.law
    report.laws[law] = report.laws.get(law, 0) + 1
    report.laws.setdefault(trial.law, 0)
    report.vacuous += outcome.status == "passed" and not outcome.informative
    report.worst_share = max(report.worst_share, round(outcome.share, 4))
    for name, held in outcome.traits.items():
        report.traits[name] = report.traits.get(name, True) and held
    for name, value in outcome.measures.items():
        report.measures[name] = max(report.measures.get(name, 0), round(value, 4))


def why_too_few(report: KernelReport) -> str:
    count = f"only {report.cases:,} of {report.planned:,} planned cases were judged"
    if 2 * report.out_of_memory > report.planned - report.cases or not report.refused:
        return f"{count}: {report.out_of_memory:,} ran out of memory"
    return f"{count}. Most were refused: {max(report.refused, key=report.refused.__getitem__)}"


def why_unjudged(report: KernelReport) -> str:
    if report.out_of_memory or not report.refused:
        return f"no case was judged: {report.out_of_memory} ran out of memory"
    return f"every case was refused: {max(report.refused, key=report.refused.__getitem__)}"
