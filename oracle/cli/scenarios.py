"""`oracle serving` and `oracle ranks`."""

import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from oracle.cli.check import CompileTimeout, RequireHardware, Targets, Timeout
from oracle.cli.terminal import Terminal
from oracle.core.results import Report
from oracle.engine.settings import HELP, Settings
from oracle.scenarios import run

Effort = Annotated[str, typer.Option(metavar="LEVEL", help=HELP["effort"])]
Seed = Annotated[int, typer.Option(help=HELP["seed"])]
Out = Annotated[Path, typer.Option(metavar="DIR", help=HELP["out"])]
Sizes = Annotated[
    list[int] | None,
    typer.Option("--ranks", "-n", metavar="N", help="A group's size. May be repeated: 2, 3, 4."),
]


def _flags(
    target: Targets = None,
    effort: Effort = Settings.effort,
    seed: Seed = Settings.seed,
    timeout: Timeout = Settings.timeout,
    compile_timeout: CompileTimeout = Settings.compile_timeout,
    require_hardware: RequireHardware = False,
    out: Out = Path("reports/latest"),
) -> None:
    """What every scenario takes."""


def _command(scenario: Callable[..., Report]) -> Callable[..., None]:
    """`scenario(targets, settings, terminal, ...)` as a command: its own flags, and `_flags`."""
    target, *shared = inspect.signature(_flags).parameters.values()
    own = list(inspect.signature(scenario).parameters.values())[3:]
    signature = inspect.Signature([target, *own, *shared])

    @functools.wraps(scenario, assigned=("__name__", "__doc__"))
    def command(*args: Any, **kwargs: Any) -> None:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        flags = bound.arguments
        targets, out, *more = map(flags.pop, ("target", "out", *(each.name for each in own)))
        settings = Settings(**flags)
        with Terminal(out) as terminal, terminal.recording(targets or [], settings):
            report = scenario(targets or [], settings, terminal, *more)
        raise typer.Exit(terminal.conclude(report))

    vars(command)["__signature__"] = signature
    return command


@_command
def serving(targets: list[str], settings: Settings, terminal: Terminal) -> Report:
    """Play a serving engine against a cache write and an attention."""
    from hypothesis.configuration import set_hypothesis_home_dir

    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # or its caches would land in the user's folder
        return run.serving(targets, settings, terminal)


@_command
def ranks(
    targets: list[str], settings: Settings, terminal: Terminal, sizes: Sizes = None
) -> Report:
    """Check context parallelism on real processes."""
    return run.ranks(targets, settings, terminal, sizes or ())
