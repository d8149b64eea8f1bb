"""Gives a command the flags of `Settings`, which are spelt there and nowhere else."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from oracle.api import settings_of
from oracle.engine.settings import FLAGS, OUT, TARGET, Settings

Command = Callable[..., None]
LATEST = Path("reports/latest")
Targets = Annotated[
    list[str] | None, typer.Option("--target", "-t", metavar=TARGET.metavar, help=TARGET.help)
]
Out = Annotated[Path, typer.Option(metavar=OUT.metavar, help=OUT.help)]


def with_settings(names: str) -> Callable[[Command], Command]:
    """Add the flags that `names` lists. They reach the function together, as `settings`."""

    def decorate(function: Command) -> Command:
        _, *own = inspect.signature(function).parameters.values()

        @functools.wraps(function, assigned=("__name__", "__doc__"))
        def command(**given: object) -> None:
            flags = {name: given.pop(name) for name in names.split()}
            function(settings=settings_of(**flags), **given)

        parameters = [*own, *map(_parameter, names.split())]
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
        vars(command)["__signature__"] = inspect.Signature(keywords)
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    kind, flag = FLAGS[name]
    long = f"--{name.replace('_', '-')}"
    three_way = kind is bool and getattr(Settings, name) is None
    spellings = filter(None, (f"{long}/--no-{long[2:]}" if three_way else long, flag.short))
    option = typer.Option(getattr(Settings, name), *spellings, metavar=flag.metavar, help=flag.help)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)
