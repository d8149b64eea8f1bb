"""Finds the changes nearest to one release, while trying few: each is a download."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from oracle.declare import UsageError
from oracle.runtimes import wheels
from oracle.runtimes.releases import ENGINES
from oracle.tools.bisect.trying import State

Judge = Callable[[str], State]  # it is asked about a release more than once


class Change(NamedTuple):
    """The case is `state` in the last of `suspects`, and was not in `before`."""

    state: State
    before: str
    suspects: Sequence[str]  # all but the last were skipped

    def __str__(self) -> str:
        verb = "began" if self.state == "fails" else "ceased"
        where = self.suspects[0] if not self.suspects[1:] else f"one of {', '.join(self.suspects)}"
        last = "passes" if self.state == "fails" else "fails"
        return f"The case {verb} to fail in {where}. It {last} in {self.before}."


def released(engine: str, first: str | None, last: str | None) -> list[str]:
    """The engine's releases from `first` to `last`, oldest first."""
    if engine not in ENGINES or ENGINES[engine].fixed:
        named = ", ".join(name for name, each in ENGINES.items() if not each.fixed)
        raise UsageError(
            f"{engine} has no releases to bisect; {named} have."
            " For the commits of a repository, give --checkout"
        )
    try:
        low, high = (Version(each) if each else None for each in (first, last))
        every = sorted(wheels.versions(ENGINES[engine].distribution), key=Version)
    except InvalidVersion as error:
        raise UsageError(f"--first and --last are releases, such as 0.25.0. {error}") from None
    except (wheels.PipError, wheels.NoPip) as error:
        raise UsageError(f"pip could not list the releases of {engine} ({error!r})") from None
    found = [x for x in every if (low or Version(x)) <= Version(x) <= (high or Version(x))]
    if len(found) < 2:
        raise UsageError(
            f"{engine} has under two releases in that range. It has {', '.join(every)}"
        )
    return found


def changes(releases: Sequence[str], origin: str | None, judge: Judge) -> Iterator[Change]:
    """The nearest change on each side of `origin`, or else of the newest release that runs."""
    starts = [origin] * (origin in releases) + list(releases[::-1])
    start = next((each for each in starts if each and judge(each) != "skipped"), None)
    if start is None:
        return
    at = releases.index(start)
    if span := _nearest(releases[at::-1], judge):
        yield Change(judge(start), span[-1], span[-2::-1])
    if span := _nearest(releases[at:], judge):
        yield Change(judge(span[-1]), span[0], span[1:])


def _nearest(line: Sequence[str], judge: Judge) -> Sequence[str] | None:
    """From the last release that is like the first of `line`, to the first that is not.

    Steps double until one differs. Where the far ones are all skipped, as old releases often are,
    it looks for the furthest that runs.
    """
    start, same, skipped = judge(line[0]), 0, len(line)
    ahead = sorted({min(2**n, len(line) - 1) for n in range(len(line).bit_length() + 1)})
    while ahead or skipped - same > 1:
        step = ahead.pop(0) if ahead else (same + skipped) // 2
        state = judge(line[step])
        if state == start:
            same, skipped = step, skipped if skipped > step else len(line)
        elif state == "skipped":
            skipped = min(skipped, step)
        else:
            return _halved(line[same : step + 1], judge)
    return None


def _halved(span: Sequence[str], judge: Judge) -> Sequence[str]:
    """Its ends differ. A skipped release in the middle gives way to its nearest neighbour."""
    for at in sorted(range(1, len(span) - 1), key=lambda at: abs(2 * at - len(span) + 1)):
        if judge(span[at]) != "skipped":
            return _halved(
                span[at:] if judge(span[at]) == judge(span[0]) else span[: at + 1], judge
            )
    return span
