"""`oracle check` and `oracle replay`."""

from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.terminal import Terminal
from oracle.engine import run
from oracle.engine.settings import HELP, Settings
from oracle.report.files import read_case
from oracle.scenarios.run import replay as replay_case

Targets = Annotated[
    list[str] | None, typer.Option("--target", "-t", metavar="T", help=HELP["target"])
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help=HELP["timeout"])]
CompileTimeout = Annotated[float, typer.Option(metavar="SECONDS", help=HELP["compile_timeout"])]
RequireHardware = Annotated[bool, typer.Option("--require-hardware", help=HELP["require_hardware"])]


def check(
    target: Targets = None,
    op: Annotated[str | None, typer.Option(metavar="OP", help=HELP["op"])] = None,
    effort: Annotated[str, typer.Option(metavar="LEVEL", help=HELP["effort"])] = Settings.effort,
    seed: Annotated[int, typer.Option(help=HELP["seed"])] = Settings.seed,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help=HELP["fail_fast"])] = False,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", help=HELP["jobs"])] = None,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help=HELP["sanitize"])] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help=HELP["out"])] = Path("reports/latest"),
) -> None:
    """Search kernels for a wrong answer."""
    settings = Settings(
        effort=effort,
        seed=seed,
        op=op,
        fail_fast=fail_fast,
        jobs=jobs,
        timeout=timeout,
        compile_timeout=compile_timeout,
        require_hardware=require_hardware,
        sanitize=sanitize,
    )
    with Terminal(out) as terminal:
        report = run.check(target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))


def replay(
    case: Annotated[Path, typer.Argument(metavar="CASE.json", help="A case that a check saved.")],
    target: Targets = None,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help=HELP["out"])] = None,
) -> None:
    """Run one saved case again: on the kernel that failed it, or on any target."""
    settings = Settings(
        timeout=timeout, compile_timeout=compile_timeout, require_hardware=require_hardware
    )
    saved = read_case(case)
    with Terminal(out) as terminal:
        report = replay_case(saved, target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))
