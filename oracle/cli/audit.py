"""`oracle audit`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oracle.core.results import FORMAT, Exit
from oracle.declare import UsageError
from oracle.engine.settings import HELP, Settings
from oracle.report.writing import Output

if TYPE_CHECKING:
    from oracle.tools.audit.trials import Graded

_MAX_SEEDS = 1000
_MARK = r'\A\W*"format": \d+,\s*"effort": "\w+",\s*"results":'
_TARGET = "Mutate this Triton kernel of your own instead, and list the mutants that survive."
_SEED = "A seed, or a range such as 0-4. May be repeated. By default 0."
_ONLY = "Only the kernels whose name, op or kind matches, `held-out` or `gpu`. May be repeated."
_CI = "One fault of each kind, and three honest kernels; by default at quick effort."
_SHRINK = "Shrink and explain each first failure, which takes most of the time."
_OUT = "Write the results to this JSON file. With --target, a folder."


def audit(
    target: Annotated[
        list[str] | None, typer.Option("--target", "-t", metavar="T", help=_TARGET)
    ] = None,
    effort: Annotated[str | None, typer.Option(metavar="LEVEL", help=HELP["effort"])] = None,
    seed: Annotated[list[str] | None, typer.Option(metavar="N[-M]", help=_SEED)] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_ONLY)] = None,
    faulty: Annotated[bool, typer.Option("--faulty", help="Only the faulty kernels.")] = False,
    honest: Annotated[bool, typer.Option("--honest", help="Only the honest kernels.")] = False,
    ci: Annotated[bool, typer.Option("--ci", help=_CI)] = False,
    baselines: Annotated[bool, typer.Option(help="Also run the two fixed-grid tests.")] = True,
    shrink: Annotated[bool, typer.Option(help=_SHRINK)] = True,
    listing: Annotated[bool, typer.Option("--list", help="List the kernels; run none.")] = False,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", help=HELP["jobs"])] = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help=_OUT)] = None,
) -> None:
    """Measure what the oracle catches, on a zoo of planted faults and honest kernels."""
    seeds = parse_seeds(seed or ["0"])
    effort = effort or ("quick" if ci else Settings.effort)
    settings = Settings(effort=effort, seed=seeds[0], jobs=jobs)
    if target:
        if only or faulty or honest or ci or listing or len(seeds) > 1:
            raise UsageError("--target takes one seed, and none of the flags that choose kernels")
        from oracle.cli.mutants import audit_target

        raise typer.Exit(audit_target(target, settings, out))
    from oracle.tools.audit import table, trials

    entries = trials.select(only or [], faulty or not honest, honest or not faulty, ci)
    if listing:
        print(table.catalogue(entries))
    else:
        file = Output(out, _MARK) if out else None
        searches = trials.audit(entries, seeds, settings, baselines, shrink)
        raise typer.Exit(_run(searches, len(entries) * len(seeds), settings, file))


def parse_seeds(given: Sequence[str]) -> list[int]:
    seeds: list[int] = []
    for text in given:
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 1 <= len(span) <= _MAX_SEEDS:
            raise UsageError(
                f"--seed {text!r}: give a number, or a range of up to {_MAX_SEEDS:,} such as 0-4"
            )
        seeds += span
    return list(dict.fromkeys(seeds))


def exit_code(results: Sequence[Graded]) -> Exit:
    """A kernel that needs absent hardware is listed, and fails the audit only if nothing ran."""
    outcomes = {each.outcome for each in results}
    if outcomes & {"missed", "false alarm"}:
        return Exit.FINDING
    if "error" in outcomes:
        return Exit.OUR_ERROR
    return Exit.PASSED if outcomes - {"not run"} else Exit.NOT_CHECKED


def _run(searches: Iterable[Graded], total: int, settings: Settings, out: Output | None) -> Exit:
    """Progress goes to stderr and the tables to stdout. Ctrl-C keeps what was done."""
    from oracle.tools.audit import table

    results: list[Graded] = []
    try:
        for result in searches:
            results.append(result)
            print(table.line(result), file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    finally:
        results.sort(key=lambda each: (each.seed, each.name))
        _save(out, settings, results)
        done = f"{len(results):,} of {total:,} searches"
        print(f"{done} at {settings.effort} effort.\n\n{table.summary(results)}")
    return exit_code(results)


def _save(out: Output | None, settings: Settings, results: list[Graded]) -> None:
    if out:
        document = {"format": FORMAT, "effort": settings.effort}
        out.write(json.dumps(document | {"results": [each.to_json() for each in results]}))
