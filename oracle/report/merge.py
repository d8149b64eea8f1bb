"""Joins the parts of a run that was split, into the report that the whole would have given."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from oracle.core.results import NO_SHARE, Finding, KernelReport, Report

T = TypeVar("T")
_WORST_FIRST = ("fail", "load_error", "incomplete", "not_run", "pass")
_WEAKEST_FIRST = ("compiled only", "interpreted", "hardware", None)
_ATTEMPTS = 6  # the draws that a refused case got, when reports did not say what was planned


def merged(reports: Sequence[Report]) -> Report:
    """One report of the shards, or of the laws, of one run.

    The caller sees to it that each part is there once. Findings keep the paths that they have.
    """
    kernels: dict[tuple[str, str], list[KernelReport]] = {}
    for report in reports:
        for kernel in report.kernels:
            kernels.setdefault((kernel.target, kernel.name), []).append(kernel)
    return replace(
        reports[0],
        started=min(each.started for each in reports),
        kernels=[_kernel(parts) for parts in kernels.values()],
        interrupted=any(each.interrupted for each in reports),
        errors=_union(each.errors for each in reports),
        seconds=round(sum(each.seconds for each in reports), 2),
        shard=None,
    )


def _kernel(parts: list[KernelReport]) -> KernelReport:
    parts = [each for each in parts if each.reason != NO_SHARE] or parts
    worst = min(parts, key=lambda each: _WORST_FIRST.index(each.verdict))
    cases, reached = sum(each.cases for each in parts), _union(each.reached for each in parts)
    findings = _findings([finding for each in parts for finding in each.findings])
    due = sum(map(_due, parts))
    refused = sum(each.refused_share * _due(each) for each in parts) / due if due else 0
    passed = any(each.verdict == "pass" for each in parts)
    absent = [set(each.no_longer_failing) for each in parts]
    whole = replace(
        worst,
        verdict="incomplete" if worst.verdict == "not_run" and passed else worst.verdict,
        mode=min((each.mode for each in parts), key=_WEAKEST_FIRST.index),
        cases=cases,
        planned=due if any(each.planned for each in parts) else 0,
        findings=findings,
        laws=_sums(each.laws for each in parts),
        configurations=_sums(each.configurations for each in parts),
        notes=_union(each.notes for each in parts),
        worst_share=max(each.worst_share for each in parts),
        traits=_least(each.traits for each in parts),
        tolerates=_least(each.tolerates for each in parts),
        measures=dict(sorted(pair for each in parts for pair in each.measures.items())),
        refused=_sums(each.refused for each in parts),
        refused_share=round(refused, 4) or worst.refused_share,
        out_of_memory=sum(each.out_of_memory for each in parts),
        vacuous=sum(each.vacuous for each in parts),
        reached=sorted(reached),
        not_reached=[goal for goal in worst.not_reached if goal not in reached],
        branches=dict(sorted(pair for each in parts for pair in each.branches.items())),
        rare_paths=_union(each.rare_paths for each in parts),
        seconds=round(sum(each.seconds for each in parts), 2),
        compiled_for=sorted(_union(each.compiled_for for each in parts)),
        no_longer_failing=sorted(set.intersection(*absent)),
        sources=_sources(parts),
    )
    return floored(whole)


def floored(kernel: KernelReport) -> KernelReport:
    """No pass with under half of the planned cases judged, whichever release wrote the report."""
    due = _due(kernel)
    if kernel.verdict != "pass" or not replace(kernel, planned=due).judged_too_few:
        return kernel
    reason = f"only {kernel.cases:,} of {due:,} cases were judged"
    return replace(kernel, verdict="incomplete", reason=reason)


def _due(kernel: KernelReport) -> int:
    """The planned cases. Of a report that does not say, the fewest that it can have had."""
    ended = kernel.cases + kernel.out_of_memory
    given_up = (sum(kernel.refused.values()) - (_ATTEMPTS - 1) * ended) // _ATTEMPTS
    return kernel.planned or ended + max(given_up, 0)


def _findings(found: list[Finding]) -> list[Finding]:
    """Of each cause the one that comes first in the plan, as a whole run would have it."""
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda each: each.index):
        alike = (each for each in kept if (each.known is None) == (finding.known is None))
        if twin := next((each for each in alike if each.covers(finding)), None):
            twin.failures += finding.failures
        else:
            kept.append(copy.copy(finding))
    return kept


def _sources(parts: list[KernelReport]) -> dict[str, str]:
    """A file that the parts saw differently gets a digest that nothing matches."""
    sources: dict[str, str] = {}
    for name, digest in (pair for each in parts for pair in each.sources.items()):
        sources[name] = digest if sources.get(name, digest) == digest else "mixed"
    return sources


def _union(lists: Iterable[list[T]]) -> list[T]:
    return list(dict.fromkeys(item for each in lists for item in each))


def _sums(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """A count of 0 stays, since it says that something was not checked."""
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


def _least(traits: Iterable[dict[str, bool]]) -> dict[str, bool]:
    """A trait holds if it held in every part that measured it."""
    return dict(sorted((pair for each in traits for pair in each.items()), reverse=True))
