"""`oracle serving` and `oracle ranks`."""

import tempfile
from typing import Annotated

import typer

from oracle.cli.flags import LATEST, Out, Targets, with_settings
from oracle.cli.terminal import Terminal
from oracle.engine.settings import Settings
from oracle.scenarios import run

_FLAGS = "effort seed timeout compile_timeout require_hardware time shard known"
Sizes = Annotated[
    list[int] | None,
    typer.Option("--ranks", "-n", metavar="N", help="A group's size. May be repeated: 2, 3, 4."),
]


@with_settings(_FLAGS)
def serving(settings: Settings, target: Targets = None, out: Out = LATEST) -> None:
    """Play a serving engine against a cache write and an attention."""
    from hypothesis.configuration import set_hypothesis_home_dir

    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # or its caches would land in the user's folder
        with Terminal(out) as terminal, terminal.recording(target or [], settings):
            report = run.serving(target or [], settings, terminal)
    raise typer.Exit(terminal.conclude(report))


@with_settings(_FLAGS)
def ranks(
    settings: Settings, target: Targets = None, sizes: Sizes = None, out: Out = LATEST
) -> None:
    """Check context parallelism on real processes."""
    with Terminal(out) as terminal, terminal.recording(target or [], settings):
        report = run.ranks(target or [], settings, terminal, sizes or ())
    raise typer.Exit(terminal.conclude(report))
