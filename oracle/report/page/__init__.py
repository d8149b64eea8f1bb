"""One HTML page of all that was found. It has no script, and loads nothing."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from oracle.core.results import KernelReport
from oracle.report import grid
from oracle.report.page import drawings, plots
from oracle.report.runs import Found, Run
from oracle.report.text import printable, replay_command

_STATUS = {
    "fail": "fail",
    "load_error": "load error",
    "incomplete": "incomplete",
    "not_run": "not run",
    "known": "known",
    "pass": "pass",
}


def page(found: Found) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)) if _is_text(value) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": "{:,}".format, "percent": "{:.0%}".format, "shell": shlex.quote}
    templates.globals |= {"grid": grid, "drawings": drawings, "plots": plots, "STATUS": _STATUS}
    templates.globals |= {"replay_command": replay_command, "goals": _goals}
    runs = found.whole_runs()
    findings = [(run, finding) for run in runs for finding in run.kernel.findings]
    findings.sort(key=lambda pair: bool(pair[1].known))
    numbers = {id(finding): number for number, (_, finding) in enumerate(findings, 1)}
    return templates.get_template("page.html.jinja").render(
        found=found,
        runs=runs,
        groups=_groups(runs),
        tally=Counter(map(grid.status, runs)),
        findings=findings,
        anchor=lambda finding: f"finding-{numbers[id(finding)]}",
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str | Path) and not hasattr(value, "__html__")


def _groups(runs: Sequence[Run]) -> list[list[Run]]:
    """The kernels of one target that ran alike."""
    groups: dict[object, list[Run]] = {}
    for run in runs:
        kernel, report = run.kernel, run.report
        how = grid.where(kernel), report.effort, report.seed, report.scope, report.checks
        groups.setdefault((kernel.target, kernel.version, how), []).append(run)
    return list(groups.values())


def _goals(kernel: KernelReport) -> dict[str, list[tuple[str, bool]]]:
    """By axis, each size or feature and whether it was reached."""
    axes: dict[str, list[tuple[str, bool]]] = {}
    for goal in [*kernel.reached, *kernel.not_reached]:
        axis, _, value = goal.rpartition("=")
        axis = axis or ("situations" if " " in value else "features")
        value = value.strip("()").replace(", ", "/") if value.startswith("(") else value
        axes.setdefault(axis, []).append((value, goal in kernel.reached))
    for values in axes.values():
        values.sort(key=lambda pair: [(len(x), x) for x in pair[0].split("/") if x.isdigit()])
    return axes
