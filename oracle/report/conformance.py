"""The conformance table in Markdown: each engine's kernels by law and by trait."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from oracle.report import grid
from oracle.report.markdown import table, text
from oracle.report.runs import Run

_INTRODUCTION = """\
# Conformance

Written by `oracle report --conformance`. Under a law stands the number of cases that were judged.
✓: the kernel has no finding. ✗: a finding of this law, listed below the table; *known* if it is
accepted. A number alone: no finding of this law, in a kernel that has another or was not fully
checked. A trait is measured and not demanded. What a kernel assumes is *needed* if a case without
it failed."""
_CELLS = {"pass": "✓ {}", "ran": "{}", "known": "✗ known", "fail": "**✗**", "none": ""}


def conformance(runs: Sequence[Run]) -> str:
    """A run of less than the whole plan says nothing of conformance, and is left out."""
    whole = sorted((run for run in runs if not run.report.scope), key=_engine)
    engines = {engine: list(group) for engine, group in groupby(whole, _engine)}
    header = [
        "Engine",
        "Version",
        "Mode",
        "Device",
        "Kernels",
        "Clean",
        "With findings",
        "Unchecked",
    ]
    rows = [[*map(text, engine), *_counts(group)] for engine, group in engines.items()]
    sections = [_section(engine, group) for engine, group in engines.items()]
    return "\n\n".join([_INTRODUCTION, table(header, rows), *sections]) + "\n"


def _engine(run: Run) -> tuple[str, str, str, str]:
    kernel = run.kernel
    name = kernel.target.removesuffix(f"@{kernel.version}")
    return name, kernel.version or "", kernel.mode or "not run", kernel.device or ""


def _counts(runs: list[Run]) -> list[str]:
    """A kernel with several runs is clean if one passed and none has a finding."""
    names = {run.kernel.name for run in runs}
    faulty = {run.kernel.name for run in runs if run.kernel.findings}
    clean = {run.kernel.name for run in runs if grid.status(run) == "pass"} - faulty
    return [str(len(each)) for each in (names, clean, faulty, names - clean - faulty)]


def _section(engine: tuple[str, str, str, str], runs: list[Run]) -> str:
    name, version, mode, device = engine
    title = text(f"{name} {version}".strip() + f": {mode}" + (f" on {device}" if device else ""))
    laws, traits, hazards = grid.laws(runs), grid.traits(runs), grid.hazards(runs)
    by_law = [
        [
            *map(text, (run.kernel.name, run.kernel.op or "", run.report.effort)),
            *(_cell(grid.cell(run, law)) for law in laws),
        ]
        for run in runs
    ]
    by_trait = [
        [
            text(run.kernel.name),
            *({True: "yes", False: "no", None: ""}[run.kernel.traits.get(x)] for x in traits),
            *(grid.assumption(run.kernel, hazard) for hazard in hazards),
        ]
        for run in runs
    ]
    columns = [*traits, *(f"assumes {hazard}" for hazard in hazards)]
    parts = [
        f"## {title}",
        table(["Kernel", "Op", "Effort", *map(text, laws)], by_law),
        table(["Kernel", *map(text, columns)], by_trait) if columns else "",
        "\n".join(dict.fromkeys(note for run in runs for note in _notes(run))),
    ]
    return "\n\n".join(filter(None, parts))


def _cell(cell: grid.Cell) -> str:
    return _CELLS[cell.state].format(f"{cell.cases:,}")


def _notes(run: Run) -> list[str]:
    notes = [
        f"{each.headline} ({each.cause})" + (f" Known: {each.known}" if each.known else "")
        for each in run.kernel.findings
    ]
    if reason := grid.reason(run):
        notes.append(f"{grid.status(run).replace('_', ' ')}: {reason}")
    return [f"- **{text(run.kernel.name or run.kernel.target)}**: {text(note)}" for note in notes]
