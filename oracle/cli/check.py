"""`oracle check` and `oracle replay`."""

from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.flags import LATEST, Out, Targets, with_settings
from oracle.cli.terminal import Terminal
from oracle.cli.watch import watch
from oracle.engine import run
from oracle.engine.fork_server import ForkServer
from oracle.engine.settings import OUT, Settings
from oracle.traffic import run as traffic


@with_settings(
    "op effort seed fail_fast jobs timeout compile_timeout require_hardware compile_only"
    " sanitize time shard known python model inputs"
)
def check(
    settings: Settings,
    target: Targets = None,
    out: Out = LATEST,
    watching: Annotated[
        bool, typer.Option("--watch", help="Check again after each save, saved failures first.")
    ] = False,
) -> None:
    """Search kernels for a wrong answer."""
    if watching:
        raise typer.Exit(watch(target or [], settings, out))
    focus = traffic.focus(settings.model, settings.inputs)
    with (
        ForkServer(python=settings.python) as fork_server,  # first, since it takes the longest
        Terminal(out) as terminal,
        terminal.recording(target or [], settings, focus.scope),
    ):
        report = run.check(target or [], settings, terminal, focus, fork_server)
    raise typer.Exit(terminal.conclude(report))


@with_settings(
    "timeout compile_timeout require_hardware compile_only debug time shard known python"
)
def replay(
    settings: Settings,
    case: Annotated[
        Path, typer.Argument(metavar="CASE", help="A saved case, a capture, or a folder of them.")
    ],
    target: Targets = None,
    out: Annotated[Path | None, typer.Option(metavar=OUT.metavar, help=OUT.help)] = None,
) -> None:
    """Run a saved case or a capture again: on the kernel that failed it, or on any target."""
    terminal = Terminal(out or traffic.default_out(case), bar=not settings.debug)
    with terminal, terminal.recording(target or [], settings, run.A_REPLAY):
        report = traffic.replay(case, target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))
