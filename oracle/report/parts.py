"""A run that pytest splits by kernel and law, put together again where pytest was started."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from oracle.core import typed
from oracle.core.results import KernelReport, Report
from oracle.report.merge import merged


def packed(report: Report, law: str = "", laws: Sequence[str] = (), order: int = 0) -> str:
    """One test's report, with its scripts, as text that can cross to another host."""
    part = {"report": dataclasses.asdict(report), "law": law, "laws": laws, "order": order}
    return json.dumps(part)


def unpacked(text: str) -> Report:
    return typed.structure(Report, json.loads(text)["report"], "a test's report")


def whole(texts: Sequence[str], kernels: Sequence[KernelReport]) -> Report:
    """The report of the tests that ran, out of those of `kernels`.

    A kernel with a law left out is incomplete.
    """
    parts = sorted(map(json.loads, texts), key=lambda part: part["order"])
    reports = [typed.structure(Report, part["report"], "a test's report") for part in parts]
    report = dataclasses.replace(merged(reports), shard=reports[0].shard)
    for kernel in report.kernels:
        own = [
            part
            for part, each in zip(parts, reports, strict=True)
            if (each.kernels[0].target, each.kernels[0].name) == (kernel.target, kernel.name)
        ]
        left_out = [law for law in own[0]["laws"] if all(part["law"] != law for part in own)]
        if left_out and kernel.verdict == "pass":
            kernel.verdict, kernel.reason = "incomplete", f"not run: {', '.join(left_out)}"
        if left_out:
            kernel.no_longer_failing = []
        for finding in kernel.findings:
            finding.case_file = finding.script_file = None  # they may be on another host
    tested = {(each.target, each.name) for each in report.kernels}
    report.kernels += [each for each in kernels if (each.target, each.name) not in tested]
    report.settle_known()
    return report
