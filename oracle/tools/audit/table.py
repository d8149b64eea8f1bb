"""An audit's results, as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from oracle.tools.audit.baselines import BASELINES
from oracle.tools.audit.trials import Graded
from oracle.tools.zoo import KINDS, Entry

_FAULTS = (
    *("Kind", "Caught", "First quarter", "Cases", "Seconds"),
    *("Right cause", "Wrong", "None", "Smallest"),
)
_HONEST = ("Honest kernels", "Searches", "Cases", "False alarms")


def line(result: Graded) -> str:
    """One search, for watching the audit go."""
    words = f"{result.outcome:<11} {result.name}, seed {result.seed}"
    if result.outcome in ("not run", "error"):
        return f"{words}: {result.reason}"
    words += f": {result.cases:,} case{'s' * (result.cases != 1)}, {result.seconds:.1f} s"
    words += f", {result.cause}" if result.cause else ""
    return words + {"wrong": " (wrong cause)", "none": " (no cause)"}.get(result.named or "", "")


def summary(results: Sequence[Graded]) -> str:
    """The faults by kind, the honest kernels, and each search that needs a look."""
    faults = [each for each in results if each.outcome in ("caught", "missed")]
    honest = [each for each in results if each.outcome in ("passed", "false alarm")]
    groups = {kind: [each for each in faults if each.kind == kind] for kind in KINDS}
    groups |= {"**all**": faults, "of these, held out": [each for each in faults if each.held_out]}
    parts = []
    if faults:
        rows = [[label, *_fault_row(group)] for label, group in groups.items() if group]
        parts += [_table([*_FAULTS, *BASELINES], rows)]
        parts += ["Cases and seconds are the median (and the most) to the first finding."]
    if honest:
        parts += [_table([*_HONEST, *BASELINES], [_honest_row(honest)])]
    odd = [r for r in results if r.outcome not in ("caught", "passed") or r.named == "wrong"]
    parts += ["\n".join(f"- {' '.join(line(each).split())}" for each in odd)] if odd else []
    return "\n\n".join(parts)


def catalogue(entries: Sequence[Entry]) -> str:
    rows = [
        [each.name, each.plain.op, each.kind or "honest", "yes" * each.plain.held_out]
        for each in entries
    ]
    return _table(["Kernel", "Op", "Kind", "Held out"], rows)


def _fault_row(group: Sequence[Graded]) -> list[str]:
    caught = [each for each in group if each.outcome == "caught"]
    named = [each.named for each in caught if each.named]
    causes = [_share([each.named == "right" for each in group])]
    causes += [str(named.count(grade)) for grade in ("wrong", "none")]
    return [
        _share([each.outcome == "caught" for each in group]),
        _share([each.outcome == "caught" and 4 * each.cases <= each.planned for each in group]),
        _spread([each.cases for each in caught], ",.0f"),
        _spread([each.seconds for each in caught], ".1f"),
        *(causes if named else "---"),
        _share([each.smallest for each in caught if each.smallest is not None]),
        *_baselines(group),
    ]


def _honest_row(group: Sequence[Graded]) -> list[str]:
    kernels, cases = {each.name for each in group}, sum(each.cases for each in group)
    alarms = sum(each.outcome == "false alarm" for each in group)
    return [*(f"{n:,}" for n in (len(kernels), len(group), cases, alarms)), *_baselines(group)]


def _baselines(group: Sequence[Graded]) -> list[str]:
    compared = [each.baselines for each in group if each.baselines is not None]
    return [_share([baseline in failed for failed in compared]) for baseline in BASELINES]


def _share(marks: Sequence[bool]) -> str:
    """Rounded down, so that only all of them read as 100%."""
    return f"{sum(marks)}/{len(marks)} ({100 * sum(marks) // len(marks)}%)" if marks else "-"


def _spread(values: Sequence[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({max(values):{style}})" if values else "-"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
