"""`oracle serving` and `oracle ranks`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.check import CompileTimeout, RequireHardware, Targets, Timeout
from oracle.cli.terminal import Terminal
from oracle.engine.settings import HELP, Settings

Effort = Annotated[str, typer.Option(metavar="LEVEL", help=HELP["effort"])]
Seed = Annotated[int, typer.Option(help=HELP["seed"])]
Out = Annotated[Path, typer.Option(metavar="DIR", help=HELP["out"])]
Sizes = Annotated[
    list[int] | None,
    typer.Option("--ranks", "-n", metavar="N", help="A group's size. May be repeated: 2, 3, 4."),
]


def serving(
    target: Targets = None,
    effort: Effort = Settings.effort,
    seed: Seed = Settings.seed,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    out: Out = Path("reports/latest"),
) -> None:
    """Play a serving engine against a cache write and an attention."""
    from hypothesis.configuration import set_hypothesis_home_dir

    from oracle.scenarios import run

    settings = _settings(effort, seed, timeout, compile_timeout, require_hardware)
    with Terminal(out) as terminal, tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # or its caches would land in the user's folder
        report = run.serving(target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))


def ranks(
    target: Targets = None,
    sizes: Sizes = None,
    effort: Effort = Settings.effort,
    seed: Seed = Settings.seed,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    out: Out = Path("reports/latest"),
) -> None:
    """Check context parallelism on real processes."""
    from oracle.scenarios import run

    settings = _settings(effort, seed, timeout, compile_timeout, require_hardware)
    with Terminal(out) as terminal:
        report = run.ranks(target or [], settings, terminal, sizes or ())
    raise typer.Exit(terminal.conclude(report))


def _settings(effort: str, seed: int, timeout: float, compiling: float, hardware: bool) -> Settings:
    return Settings(
        effort, seed, timeout=timeout, compile_timeout=compiling, require_hardware=hardware
    )
