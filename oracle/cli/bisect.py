"""`oracle bisect`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.flags import with_settings
from oracle.cli.terminal import say
from oracle.core.results import Exit
from oracle.declare import UsageError, choose
from oracle.engine.replay import origin
from oracle.engine.settings import Settings
from oracle.report.files import read_case
from oracle.report.text import printable
from oracle.tools.bisect import commits, releases
from oracle.tools.bisect.trying import Named, State, try_on


def _option(metavar: str, words: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=words)


@with_settings("timeout compile_timeout require_hardware python")
def bisect(
    settings: Settings,
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A saved case.")],
    target: Annotated[
        str | None, _option("T", "By default the one that failed it.", "--target", "-t")
    ] = None,
    first: Annotated[str | None, _option("FROM", "The oldest release or commit.")] = None,
    last: Annotated[str | None, _option("TO", "The newest release or commit.")] = None,
    checkout: Annotated[Path | None, _option("DIR", "Bisect this repository's commits.")] = None,
    step: Annotated[
        str | None, _option("began|ceased", "Judge one commit, for a git bisect run of your own.")
    ] = None,
) -> None:
    """Find the release or the commit in which a saved case began or ceased to fail."""
    if step is not None:
        raise typer.Exit(_one_step(case, target, step, settings))
    named = _named(case, target)
    if checkout is None:
        raise typer.Exit(_over_releases(case, named, first, last, settings))
    if first is None:
        raise UsageError("--checkout needs --first, the oldest commit to try")
    arguments = [*_flags(settings), str(case.resolve())]
    raise typer.Exit(commits.bisect(checkout, first, last or "HEAD", named, arguments))


def _named(case: Path, target: str | None) -> Named:
    saved = read_case(case)
    return Named.of(target or origin(saved)).like(Named.of(saved.target or ""))


def _one_step(case: Path, target: str | None, step: str, settings: Settings) -> int:
    old: State = "passes" if choose("step", step, ("began", "ceased")) == "began" else "fails"
    tried = try_on(case, _named(case, target).at(None), settings)
    say(printable(str(tried)))
    return commits.step_code(tried.state, old)


def is_step(arguments: list[str]) -> bool:
    """Whether this command line judges one commit for git, even if it cannot be parsed."""
    return arguments[:1] == ["bisect"] and any(x.split("=")[0] == "--step" for x in arguments)


def _flags(settings: Settings) -> list[str]:
    flags = [f"--timeout={settings.timeout}", f"--compile-timeout={settings.compile_timeout}"]
    flags += ["--require-hardware"] * settings.require_hardware
    if python := settings.python:  # steps run in another folder
        flags.append(f"--python={Path(shutil.which(python) or python).absolute()}")
    return flags


def _over_releases(
    case: Path, named: Named, first: str | None, last: str | None, settings: Settings
) -> Exit:
    every = releases.released(named.place, first, last)
    states: dict[str, State] = {}

    def judge(release: str) -> State:
        if release not in states:
            tried = try_on(case, named.at(release), settings)
            say(printable(f"{named.place} {release} {tried}"))
            states[release] = tried.state
        return states[release]

    found = list(releases.changes(every, named.release, judge))
    judged = [each for each in every if states.get(each, "skipped") != "skipped"]
    skipped = [each for each in every if states.get(each) == "skipped"]
    lines = [str(each) for each in found] or ["No change was found."]
    for end, words in zip(judged[:1] + judged[-1:], ("oldest", "newest"), strict=False):
        lines.append(f"The {words} release that was judged is {end}, where it {states[end]}.")
    say("\n".join(["", *lines, *[f"Skipped: {', '.join(skipped)}"] * bool(skipped)]))
    return Exit.PASSED if found else Exit.NOT_CHECKED
