"""`oracle check` and `oracle replay`."""

from pathlib import Path
from typing import Annotated

import typer

from oracle.api import settings_of
from oracle.cli.terminal import Terminal
from oracle.engine import run
from oracle.engine.settings import HELP, Settings
from oracle.recorder import A_REPLAY
from oracle.traffic import run as traffic

Targets = Annotated[
    list[str] | None, typer.Option("--target", "-t", metavar="T", help=HELP["target"])
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help=HELP["timeout"])]
CompileTimeout = Annotated[float, typer.Option(metavar="SECONDS", help=HELP["compile_timeout"])]
RequireHardware = Annotated[bool, typer.Option("--require-hardware", help=HELP["require_hardware"])]
CompileOnly = Annotated[bool, typer.Option("--compile-only", help=HELP["compile_only"])]
KnownFile = Annotated[Path | None, typer.Option(metavar="FILE", help=HELP["known"])]
Python = Annotated[str | None, typer.Option(metavar="PATH", help=HELP["python"])]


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
    compile_only: CompileOnly = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help=HELP["sanitize"])] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help=HELP["out"])] = Path("reports/latest"),
    time: Annotated[str | None, typer.Option(metavar="DURATION", help=HELP["time"])] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help=HELP["shard"])] = None,
    known: KnownFile = None,
    python: Python = None,
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_CONFIG", help=HELP["model"])] = None,
    inputs: Annotated[str | None, typer.Option(metavar="DIR", help=HELP["inputs"])] = None,
) -> None:
    """Search kernels for a wrong answer."""
    settings = settings_of(
        effort=effort,
        seed=seed,
        op=op,
        fail_fast=fail_fast,
        jobs=jobs,
        timeout=timeout,
        compile_timeout=compile_timeout,
        require_hardware=require_hardware,
        compile_only=compile_only,
        sanitize=sanitize,
        time=time,
        shard=shard,
        known=known,
        model=model,
        inputs=inputs,
        python=python,
    )
    with Terminal(out) as terminal, terminal.recording(target or [], settings):
        report = run.check(target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))


def replay(
    case: Annotated[
        Path, typer.Argument(metavar="CASE", help="A saved case, a capture, or a folder of them.")
    ],
    target: Targets = None,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    compile_only: CompileOnly = False,
    debug: Annotated[bool, typer.Option("--debug", help=HELP["debug"])] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help=HELP["out"])] = None,
    known: KnownFile = None,
    python: Python = None,
) -> None:
    """Run a saved case or a capture again: on the kernel that failed it, or on any target."""
    settings = Settings(
        timeout=timeout,
        compile_timeout=compile_timeout,
        require_hardware=require_hardware,
        compile_only=compile_only,
        debug=debug,
        known=known,
        python=python,
    )
    out = out or traffic.default_out(case)
    terminal = Terminal(out, bar=not debug)
    with terminal, terminal.recording(target or [], settings, A_REPLAY):
        report = traffic.replay(case, target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))
